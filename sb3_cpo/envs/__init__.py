"""The tasks that ``import sb3_cpo`` registers with Gymnasium."""


def register_envs() -> None:
    """Register every task by name, without importing any simulator."""
