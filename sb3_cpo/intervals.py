"""Standard errors and confidence intervals for the mean of independent samples."""

import math
from typing import TypeAlias

import numpy as np
from scipy.special import betaincinv, stdtrit

Interval: TypeAlias = tuple[float, float]

CONFIDENCE = 0.95
_UPPER = (1 + CONFIDENCE) / 2
#: How many standard deviations beyond the extremes seen a cost is allowed for.
HEADROOM = 2


def linearized(rates: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Samples whose mean is that of ``rates`` weighted by ``sizes``, and whose spread is the delta method's."""
    mean = np.average(rates, weights=sizes)
    return mean + (rates - mean) * sizes / sizes.mean()


def standard_error(samples: np.ndarray) -> float:
    """The standard error of the mean, or NaN for a single sample."""
    shifted = samples - samples[0]  # Equal samples then have no spread from the rounding of their mean.
    return float(shifted.std(ddof=1)) / len(samples) ** 0.5 if len(samples) > 1 else math.nan


def student_interval(samples: np.ndarray) -> Interval:
    """Student's interval. It is unbounded for a single sample."""
    radius = float(stdtrit(len(samples) - 1, _UPPER)) * standard_error(samples) if len(samples) > 1 else math.inf
    return float(samples.mean()) - radius, float(samples.mean()) + radius


def bounded_interval(samples: np.ndarray, low: float, high: float) -> Interval:
    """
    An interval for samples that lie between ``low`` and ``high``, however skewed.

    Each end is a quantile of the mean under random (flat Dirichlet) weights, after one more sample is put at that
    bound. For samples of 0 and 1 this is Clopper and Pearson's exact interval.
    """
    shares = (samples - low) / (high - low)
    return high - (high - low) * _upper_share(1 - shares), low + (high - low) * _upper_share(shares)


def _upper_share(shares: np.ndarray) -> float:
    """The upper end for samples in [0, 1], from the beta distribution with the weighted mean's first two moments."""
    shares = np.append(shares, 1.0)
    mean, variance = shares.mean(), shares.var() / (len(shares) + 1)
    if mean > 1 - 1e-12:
        return 1.0
    concentration = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * concentration, (1 - mean) * concentration, _UPPER))


def cost_interval(samples: np.ndarray) -> Interval:
    """
    An interval for costs, not all 0, of which no bound is known.

    It spans Student's, which is right for a few bell-shaped samples, and the one whose bounds lie somewhat beyond
    the extremes seen, which is right for rare and skewed costs. Costs that all have one sign are bounded by 0.
    """
    room = HEADROOM * float(samples.std())
    low = float(samples.min()) - room if samples.min() < 0 else 0.0
    high = float(samples.max()) + room if samples.max() > 0 else 0.0
    lows, highs = zip(student_interval(samples), bounded_interval(samples, low, high), strict=True)
    return max(min(lows), -math.inf if low else 0.0), min(max(highs), math.inf if high else 0.0)
