"""
Drive fast on highway-env's motorway, and crash in at most one episode in ten.

The environment is used as it is: it reports ``info["crashed"]``, and the limit names that key. It needs
``pip install highway-env``.
"""

import gymnasium as gym

from sb3_cpo import CPO, Constraint, ConstraintReport, evaluate_constraints


def make_env() -> gym.Env:
    # With the limit in charge of crashes, the reward needs no hand-tuned penalty for them.
    return gym.make("highway_env:highway-fast-v0", config={"collision_reward": 0, "vehicles_count": 10})


def main(steps: int = 20_000, n_eval_episodes: int = 50) -> ConstraintReport:
    model = CPO(
        "MlpPolicy",
        make_env(),
        cost_limit={"crashed": Constraint(0.1, kind="probability")},
        n_steps=min(steps, 256),  # The simulator is slow and episodes are short, so update often.
        gamma=0.8,
        verbose=1,
        seed=0,
    )
    return evaluate_constraints(model.learn(steps), make_env(), n_eval_episodes)


if __name__ == "__main__":
    print(main())
