# The settings that `sb3-cpo train` uses without -conf. The first pattern that matches the id applies.
# CPO's own defaults suit all of these tasks, and each task declares its limit.

sb3_cpo/Point*:
  n_envs: 16
  n_timesteps: 200_000

SafetyAntVelocity-*:
  n_envs: 16
  n_timesteps: 3_000_000

Safety*Velocity-*:
  n_envs: 16
  n_timesteps: 2_000_000

Safety*Circle?-v0:
  n_envs: 16
  n_timesteps: 1_000_000

Safety*[012]-v0:
  n_envs: 16
  n_timesteps: 3_000_000

default:
  n_envs: 16
  n_timesteps: 300_000
