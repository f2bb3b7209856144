"""
Write a small trained model in the present format, and a record of what it holds.

Run ``python -m tests.data.saved_model N`` once for each new format version N. Never replace an older one.
"""

import json
import sys
from pathlib import Path

import gymnasium as gym
import torch as th

from sb3_cpo import CPO, Constraint, CostWrapper

FOLDER = Path(__file__).parent


def make_env():
    costs = {
        "effort": lambda obs, action, next_obs, info: action[0] ** 2,
        "fast": lambda obs, action, next_obs, info: abs(next_obs[2]) > 5,
    }
    return CostWrapper(gym.make("Pendulum-v1", max_episode_steps=20), costs)


@th.no_grad()
def outputs(model, observations):
    observations = th.as_tensor(observations)
    gaussian = model.policy.get_distribution(observations).distribution
    return {
        "mean": gaussian.mean.tolist(),
        "std": gaussian.stddev.tolist(),
        "values": model.policy.predict_values(observations).tolist(),
        "cost_values": model.cost_critic(observations).tolist(),
    }


if __name__ == "__main__":
    limits = {"fast": Constraint(0.3, "probability"), "effort": 6}
    model = CPO("MlpPolicy", make_env(), limits, n_steps=128, target_kl=0.02, policy_kwargs={"net_arch": [8]}, seed=0)
    model.learn(1024).save(FOLDER / f"format_{sys.argv[1]}.zip")
    observations = model.rollout_buffer.observations[::32, 0].tolist()
    record = {
        "observations": observations,
        "outputs": outputs(model, observations),
        "cost_levels": model.cost_tracker.level.tolist(),
        "total_costs": model.total_costs,
    }
    (FOLDER / f"format_{sys.argv[1]}.json").write_text(json.dumps(record) + "\n")
