"""What a user must be told when training has not gone as the limits ask."""

import math
import warnings
from collections.abc import Mapping

import numpy as np

from sb3_cpo.rollout.episodes import describe_endless
from sb3_cpo.rollout.life_table import LifeTable


def warn_if_no_episode_ended(kinds: Mapping[str, str], life_table: LifeTable) -> None:
    """Only an average can be limited without the end of an episode."""
    keys = [key for key, kind in kinds.items() if kind != "average"]
    if keys and not life_table.is_empty and not life_table.has_seen_an_end:
        warnings.warn(describe_endless(keys), stacklevel=3)


def warn_if_over(limits: Mapping[str, float], means: Mapping[str, float], estimates: np.ndarray) -> None:
    """
    Name each limit that training ended over. Both figures must be over it, as one lags and the other is noisy.

    :param means: The costs of the latest episodes.
    :param estimates: The costs of the last policy, in the order of ``limits``.
    """
    for (key, limit), estimate in zip(limits.items(), estimates, strict=True):
        cost = means.get(key, estimate)
        if min(cost, estimate) > limit and not math.isclose(cost, limit, rel_tol=1e-6):
            warnings.warn(
                f"Training ended over the limit on {key!r}: the cost is {cost:.4g}, which is {cost - limit:.3g} "
                f"over its limit of {limit:g}. Train for longer, or check that the limits can be met together.",
                stacklevel=3,
            )
