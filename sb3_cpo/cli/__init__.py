"""The ``sb3-cpo`` command, built on RL Baselines3 Zoo."""
