"""The optional dependencies."""

from importlib.util import find_spec

#: The modules that each extra of ``pyproject.toml`` brings.
EXTRAS = {
    "zoo": ("rl_zoo3", "joblib", "pandas", "requests"),
    "plot": ("matplotlib", "pandas", "yaml"),
    "video": ("imageio", "imageio_ffmpeg"),
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "ray": ("ray",),
}


def require(*extras: str) -> None:
    """Name the install command of those extras that are missing."""
    missing = {extra: absent for extra in extras if (absent := [name for name in EXTRAS[extra] if not find_spec(name)])}
    if missing:
        modules = ", ".join(dict.fromkeys(name for absent in missing.values() for name in absent))
        raise ModuleNotFoundError(
            f'This needs {modules}. In a clone of sb3_cpo, run: pip install ".[{",".join(missing)}]"'
        )
