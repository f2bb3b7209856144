"""Checked, read-only copies of the arrays that users pass."""

from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

#: How far from 1 probabilities may sum. It admits float32, and what it admits is normalised.
SUM_TOLERANCE = 1e-5


def is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def as_floats(name: str, value: Any) -> np.ndarray:
    """A read-only copy in float64."""
    try:
        array = np.array(value, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    array.flags.writeable = False
    return array


def as_table(name: str, value: Any, **axes: int) -> np.ndarray:
    """A finite array whose axes have these names and lengths."""
    array, shape = as_floats(name, value), tuple(axes.values())
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape ({', '.join(axes)}) = {shape}, not {array.shape}.")
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"{name}{index} is {array[tuple(index)]}, but must be finite.")
    return array


def as_probabilities(name: str, value: Any, **axes: int) -> np.ndarray:
    """An array of distributions along the last axis."""
    array = as_table(name, value, **axes)
    array = array / _checked_sums(name, array.sum(axis=-1), array.min(axis=-1))[..., None]
    array.flags.writeable = False
    return array


def as_sparse_transitions(value: Any, n_states: int, n_actions: int) -> sparse.csr_array:
    """A matrix with the distribution of the next state in row ``state * n_actions + action``."""
    shapes = [(n_states, n_actions, n_states), (n_states * n_actions, n_states)]
    if value.shape not in shapes:
        raise ValueError(f"Sparse transitions must have the shape {shapes[0]} or {shapes[1]}, not {value.shape}.")
    matrix = sparse.csr_array(value.reshape(shapes[1]), dtype=float, copy=True)
    sums, lowest = matrix.sum(axis=1), matrix.min(axis=1).toarray()
    _checked_sums("transitions", sums.reshape(n_states, n_actions), lowest.reshape(n_states, n_actions))
    return sparse.diags_array(1 / sums) @ matrix


def _checked_sums(name: str, sums: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    is_valid = (np.abs(sums - 1) <= SUM_TOLERANCE) & (lowest >= 0)
    if not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0].tolist())
        fault = f"has the entry {lowest[index]:g}" if lowest[index] < 0 else f"sums to {sums[index]:g}"
        remedy = " To end an episode, go to a state that only leads to itself." if name == "transitions" else ""
        raise ValueError(
            f"{name}{list(index) or ''} {fault}, but must hold probabilities that sum to 1."
            + (remedy if lowest[index] >= 0 and sums[index] < 1 else "")
        )
    return sums
