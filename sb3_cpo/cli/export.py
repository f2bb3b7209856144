"""``sb3-cpo export``: a run's policy as ONNX, checked against ``predict``."""

import os
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_cpo.cli.loading import load_model, make_env
from sb3_cpo.cli.runs import find_model
from sb3_cpo.export import export_onnx
from sb3_cpo.files import write_atomically
from sb3_cpo.structure import observation_parts

CHECKED_STEPS = 64


def main(args: Namespace) -> int:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise onnxruntime reports its use to Microsoft.
    run, model_path = find_model(args.run, args.load_best)
    if args.output.suffix != ".onnx":
        raise ValueError(f"The output must be an .onnx file, not {args.output}.")
    with closing(make_env(run, model_path, n_envs=1, seed=0)) as env, TemporaryDirectory() as folder:
        model, draft = load_model(run, model_path), Path(folder, "policy.onnx")
        spaces: Any = observation_parts(env.observation_space).values()
        channels_last = any(is_image_space(space) and not is_image_space_channels_first(space) for space in spaces)
        export_onnx(model, draft, unwrap_vec_normalize(env), channels_last)
        check_against_predict(draft, model, env)
        args.output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(args.output, draft.read_bytes())
    print(f"Wrote {args.output}. In onnxruntime it took the actions of {model_path} for {CHECKED_STEPS} steps.")
    if outside := [key for key in ("env_wrapper", "vec_env_wrapper", "frame_stack") if run.config.get(key)]:
        print(f"It takes observations as they are after the run's {' and '.join(outside)}.")
    return 0


def check_against_predict(path: Path, model: BaseAlgorithm, env: VecEnv) -> None:
    """Play the environment, and refuse a file whose actions differ from the model's."""
    import onnxruntime

    session, normalizer = onnxruntime.InferenceSession(path), unwrap_vec_normalize(env)
    obs: Any = env.reset()
    for step in range(CHECKED_STEPS):
        raw = normalizer.get_original_obs() if normalizer and normalizer.norm_obs else obs
        inputs = {f"obs.{key}": part for key, part in raw.items()} if isinstance(raw, dict) else {"obs": raw}
        (action,) = session.run(["action"], {part.name: inputs[part.name] for part in session.get_inputs()})
        expected = model.predict(obs, deterministic=True)[0]
        if not np.allclose(action, expected, rtol=1e-3, atol=1e-4):
            raise ValueError(
                f"At step {step} the ONNX file acts {action}, but the model {expected}. Nothing was written."
            )
        obs = env.step(model.predict(obs)[0])[0]
