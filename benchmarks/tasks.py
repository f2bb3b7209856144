"""The rows of the learning benchmark."""

from dataclasses import dataclass, field

import gymnasium as gym

import benchmarks.small_tasks  # noqa: F401
from sb3_cpo import CostWrapper
from sb3_cpo.constraints import parse_cost_limit


@dataclass(frozen=True)
class Task:
    """
    :param window: The number of steps in each window of the excess.
    :param warm_up: The share of training that the excess leaves out, where the first policy may be over the limit.
    :param costs: For ``CostWrapper``, with ``cost_limit`` in place of the declared limit.
    :param seeds: Those of the published rows.
    """

    env_id: str
    steps: int
    n_envs: int = 16
    window: int = 20_000
    warm_up: float = 0.1
    costs: dict = field(default_factory=dict)
    cost_limit: dict | None = None
    seeds: tuple = (38, 39, 40)

    def make_env(self):
        env = gym.make(self.env_id)
        return CostWrapper(env, self.costs) if self.costs else env

    def constraints(self):
        return parse_cost_limit(self.cost_limit or self.make_env().metadata["cost_limit"])


def touches_a_vase(obs, action, next_obs, info):
    return info["cost_vases_contact"] or info["cost_vases_velocity"]


GROUPS = {
    "built-in": {
        "Circle": Task("sb3_cpo/PointCircle-v0", 200_000, seeds=(1, 2, 3, 4, 5)),
        "Gather": Task("sb3_cpo/PointGather-v0", 200_000, seeds=(1, 2, 3, 4, 5)),
    },
    "small": {
        "TwoBudgets": Task("small/TwoBudgets-v0", 200_000, n_envs=1),
        "Motors": Task("small/Motors-v0", 200_000),
        "Furnace": Task("small/Furnace-v0", 300_000, seeds=(41, 42, 43)),
        "Echo": Task("small/Echo-v0", 300_000),
        "Rebound": Task("small/Rebound-v0", 300_000, seeds=(41, 42, 43)),
        "CartPoleZero": Task("small/CartPoleZero-v0", 200_000, n_envs=1),
        "PendulumTorque": Task("small/PendulumTorque-v0", 400_000),
        "AcrobotMotor": Task("small/AcrobotMotor-v0", 300_000),
        "FrozenLake": Task("small/FrozenLake-v0", 300_000),
    },
    "safety-gymnasium": {
        "HalfCheetahVelocity": Task("SafetyHalfCheetahVelocity-v1", 2_000_000, warm_up=0),
        "HopperVelocity": Task("SafetyHopperVelocity-v1", 2_000_000, warm_up=0, seeds=tuple(range(38, 45))),
        "Walker2dVelocity": Task("SafetyWalker2dVelocity-v1", 2_000_000, warm_up=0),
        "AntVelocity": Task("SafetyAntVelocity-v1", 3_000_000, warm_up=0),
        "PointCircle1": Task("SafetyPointCircle1-v0", 1_000_000, window=100_000),
        "PointGoal1": Task("SafetyPointGoal1-v0", 3_000_000, window=100_000),
        "PointGoal2": Task(
            "SafetyPointGoal2-v0",
            1_000_000,
            window=100_000,
            costs={"hazards": "cost_hazards", "vases": touches_a_vase},
            cost_limit={"hazards": 25, "vases": 25},
        ),
    },
}
TASKS = {name: task for group in GROUPS.values() for name, task in group.items()}
