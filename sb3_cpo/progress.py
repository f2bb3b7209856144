"""A progress bar that shows the return, and each cost against its limit."""

import math
from typing import Any

from stable_baselines3.common.callbacks import ProgressBarCallback
from stable_baselines3.common.utils import safe_mean


class CostProgressBarCallback(ProgressBarCallback):
    """SB3's progress bar, with one line beside it for the return and for each cost of the latest episodes."""

    def _on_training_start(self) -> None:
        # Optional dependencies, whose absence the constructor has reported.
        from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
        from tqdm.rich import FractionColumn, RateColumn, tqdm

        columns = (
            TaskProgressColumn(),
            BarColumn(bar_width=None),
            FractionColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            RateColumn(unit="it"),
            TextColumn("{task.description}", markup=False),  # Cost keys are the user's text.
        )
        self.pbar = tqdm(total=self.locals["total_timesteps"] - self.model.num_timesteps, progress=columns)

    def _on_rollout_end(self) -> None:
        self.pbar.set_description_str("\n".join(_describe(self.model)))


def _describe(model: Any) -> list[str]:
    """The figures that a rollout has just logged. Those that need a finished episode are left out until one has."""
    lines = []
    if model.ep_info_buffer:
        lines.append(f"return {safe_mean([episode['r'] for episode in model.ep_info_buffer]):.4g}")
    for key, constraint in model.constraints.items():
        if (cost := model.recent_costs.get(key)) is not None:
            side = "within" if cost <= constraint.limit else "OVER"
            lines.append(
                f"{key} {cost:.4g}" + (f", {side} {constraint.limit:g}" if constraint.limit < math.inf else "")
            )
    return lines
