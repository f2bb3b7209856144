"""Backtracking along a step."""

from collections.abc import Callable, Sequence

import torch as th
from torch import nn


@th.no_grad()
def line_search(
    parameters: Sequence[nn.Parameter],
    step: th.Tensor,
    accept: Callable[[float], bool],
    shrinking_factor: float,
    max_iter: int,
) -> float:
    """
    Move the parameters by the largest fraction of ``step`` that is accepted.

    :param accept: Judges the parameters as they then are, given the fraction.
    :return: The fraction taken. If it is 0, or if ``accept`` raises, the parameters are exactly as they were.
    """
    starts = [parameter.clone() for parameter in parameters]
    changes = step.split([parameter.numel() for parameter in parameters])
    taken = 0.0
    try:
        for fraction in (shrinking_factor**attempt for attempt in range(max_iter)):
            for parameter, start, change in zip(parameters, starts, changes, strict=True):
                parameter.copy_(start + fraction * change.view_as(start))
            if accept(fraction):
                taken = fraction
                break
    finally:
        if not taken:
            for parameter, start in zip(parameters, starts, strict=True):
                parameter.copy_(start)
    return taken
