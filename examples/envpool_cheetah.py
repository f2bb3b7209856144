"""
Train on EnvPool's batched HalfCheetah, under the speed limit of ``SafetyHalfCheetahVelocity-v1``.

EnvPool steps all its environments in one call, on as many threads as there are cores. It needs ``pip install envpool``.
"""

import envpool
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_cpo import CPO, ConstraintReport, evaluate_constraints

MAX_SPEED = 3.2096


class PooledCheetahs(VecEnv):
    """A pool as a ``VecEnv``, with a cost of 1 for each step that is too fast."""

    render_mode = None

    def __init__(self, n_envs: int, seed: int):
        self.pool = envpool.make_gymnasium("HalfCheetah-v4", num_envs=n_envs, seed=seed)
        super().__init__(n_envs, self.pool.observation_space, self.pool.action_space)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions):
        self.actions = actions.astype(np.float64)

    def step_wait(self):
        obs, rewards, terminated, truncated, info = self.pool.step(self.actions)
        infos = [{"cost": cost} for cost in (info["x_velocity"] > MAX_SPEED).astype(float).tolist()]
        dones = terminated | truncated
        # A pool resets on the next step, but SB3 expects the new episode's observation at once.
        for index in np.flatnonzero(dones):
            infos[index].update(
                {"terminal_observation": obs[index].copy(), "TimeLimit.truncated": not terminated[index]}
            )
            obs[index] = self.pool.reset(np.array([index], dtype=np.int32))[0][0]
        return obs, rewards, dones, infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name, value, indices=None):
        setattr(self, attr_name, value)

    def env_method(self, method_name, *args, indices=None, **kwargs):
        raise NotImplementedError("A pool has no single environments to call.")

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False for _ in self._get_indices(indices)]

    def close(self):
        self.pool.close()


def main(steps: int = 1_000_000, n_envs: int = 16) -> ConstraintReport:
    model = CPO("MlpPolicy", VecMonitor(PooledCheetahs(n_envs, seed=0)), cost_limit=25, verbose=1, seed=0)
    return evaluate_constraints(model.learn(steps), PooledCheetahs(n_envs, seed=100), n_eval_episodes=2 * n_envs)


if __name__ == "__main__":
    print(main())
