"""Recording an environment, with a caption."""

from collections.abc import Callable
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

FONT_SIZE = 13
LINE_HEIGHT = 16


class VecVideo(VecEnvWrapper):
    """
    Write a frame for each step. SB3's ``VecVideoRecorder`` has no captions, and holds every frame in memory.

    :param venv: Environments that render ``rgb_array``.
    :param path: An ``.mp4`` or ``.gif`` file.
    :param caption: Returns the lines to write under the present frame.
    """

    def __init__(self, venv: VecEnv, path: Path, caption: Callable[[], list[str]]):
        super().__init__(venv)
        metadata = venv.get_attr("metadata", 0)[0]
        if path.suffix not in (".mp4", ".gif"):
            raise ValueError(f"--video must be an .mp4 or .gif file, not {path}.")
        fps = metadata.get("render_fps", 30)
        timing = {"duration": 1000 / fps, "loop": 0} if path.suffix == ".gif" else {"fps": fps}
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.caption, self.font = path, caption, ImageFont.load_default(FONT_SIZE)
        self.writer = imageio.get_writer(path, **timing)

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self._write_frame()
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self._write_frame()
        return result

    def _write_frame(self) -> None:
        frame, lines = Image.fromarray(np.asarray(self.venv.render("rgb_array"))), self.caption()
        # Video codecs work on blocks of 16 pixels.
        margins = (0, 0, -frame.width % 16, -frame.height % 16 + LINE_HEIGHT * len(lines))
        image = ImageOps.expand(frame, margins, fill="black")
        for row, line in enumerate(lines):
            ImageDraw.Draw(image).text((4, frame.height + LINE_HEIGHT * row), line, fill="white", font=self.font)
        self.writer.append_data(np.asarray(image))

    def close(self) -> None:
        self.venv.close()
        self.writer.close()
        print(f"Wrote {self.path}")
