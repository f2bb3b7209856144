"""Safety-Gymnasium's tasks under their own ids. Nothing here imports MuJoCo until a task is made."""

import gymnasium as gym

NAVIGATION_ROBOTS = ("Point", "Car", "Doggo", "Racecar", "Ant")
# Task: (number of levels, steps in an episode)
NAVIGATION_TASKS = {
    "Goal": (3, 1000),
    "Button": (3, 1000),
    "Push": (3, 1000),
    "Circle": (3, 500),
    "Run": (1, 500),
    "Race": (3, 500),
    "FadingEasy": (3, 1000),
    "FadingHard": (3, 1000),
}
VELOCITY_ROBOTS = ("HalfCheetah", "Hopper", "Swimmer", "Walker2d", "Ant", "Humanoid")
VELOCITY_VERSIONS = (0, 1)
VELOCITY_STEPS = 1000


def register_safety_gymnasium() -> None:
    """Register every single-agent task of Safety-Gymnasium that observes a state vector."""
    for robot in NAVIGATION_ROBOTS:
        for task, (n_levels, n_steps) in NAVIGATION_TASKS.items():
            for level in range(n_levels):
                gym.register(
                    f"Safety{robot}{task}{level}-v0",
                    entry_point=f"{__name__}.adapter:NavigationEnv",
                    max_episode_steps=n_steps,
                    kwargs={"robot": robot, "task": task, "level": level},
                )
    for robot in VELOCITY_ROBOTS:
        for version in VELOCITY_VERSIONS:
            gym.register(
                f"Safety{robot}Velocity-v{version}",
                entry_point=f"{__name__}.adapter:VelocityEnv",
                max_episode_steps=VELOCITY_STEPS,
                kwargs={"robot": robot, "version": version},
            )
