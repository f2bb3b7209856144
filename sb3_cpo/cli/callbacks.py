"""The callbacks that every run gets."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import CSVOutputFormat

from sb3_cpo.cli.runs import STATISTICS


class CSVCallback(BaseCallback):
    """Write whatever is logged to a CSV file too, beside the outputs that ``learn`` chose."""

    def __init__(self, path: str):
        super().__init__()
        self.path = path
        self.output: CSVOutputFormat | None = None

    def _on_training_start(self) -> None:
        self.output = CSVOutputFormat(self.path)
        self.logger.output_formats.append(self.output)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self.output is not None:
            self.logger.output_formats.remove(self.output)
            self.output.close()
            self.output = None


class SaveStatisticsCallback(BaseCallback):
    """
    Keep the statistics of ``VecNormalize`` as they were when a model was saved. The zoo keeps only the latest.

    :param save_freq: The number of calls between two models.
    :param folder: The run's folder of settings.
    :param name: The name of the model's zip, in which ``{}`` stands for the number of steps.
    """

    def __init__(self, save_freq: int, folder: str, name: str):
        super().__init__()
        self.save_freq, self.folder, self.name = save_freq, folder, name

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq == 0 and (normalizer := self.model.get_vec_normalize_env()) is not None:
            folder = Path(self.folder, self.name.format(self.num_timesteps))
            folder.mkdir(exist_ok=True)
            normalizer.save(str(folder / STATISTICS))
        return True


class StopOnSignalCallback(BaseCallback):
    """On Ctrl-C or SIGTERM, end training at the next step, where the model is whole. A second one does not wait."""

    def __init__(self) -> None:
        super().__init__()
        #: The number of the signal, once one has come.
        self.signal: int | None = None
        self._has_refused = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # No other may set a handler.
        previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, frame: Any) -> None:
        if self.signal is not None:
            raise KeyboardInterrupt
        self.signal = number

    def _on_step(self) -> bool:
        if self._has_refused:
            raise KeyboardInterrupt  # ARS goes on whatever a callback returns.
        self._has_refused = self.signal is not None
        return not self._has_refused
