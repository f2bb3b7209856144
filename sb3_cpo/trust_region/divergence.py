"""The KL divergence of the whole action."""

from copy import copy

import torch as th
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch.distributions import Bernoulli, Categorical
from torch.nn.functional import logsigmoid


@th.no_grad()
def frozen_distribution(policy: ActorCriticPolicy, observations: PyTorchObs) -> Distribution:
    """The policy's distribution as it is now. ``get_distribution`` returns an object that the next call changes."""
    return copy(policy.get_distribution(observations))


def mean_kl(old: Distribution, new: Distribution) -> th.Tensor:
    """``KL(old || new)``, summed over the action's dimensions and averaged over samples."""
    olds, news = (d.distribution if isinstance(d.distribution, list) else [d.distribution] for d in (old, new))
    return th.stack([_kl(p, q).sum() / p.batch_shape[0] for p, q in zip(olds, news, strict=True)]).sum()


def _kl(p: th.distributions.Distribution, q: th.distributions.Distribution) -> th.Tensor:
    # Torch's formulas go through probabilities, and give infinity once one of those rounds to 0 or 1.
    if isinstance(p, Bernoulli) and isinstance(q, Bernoulli):
        on, off = (th.sigmoid(s * p.logits) * (logsigmoid(s * p.logits) - logsigmoid(s * q.logits)) for s in (1, -1))
        return on + off
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        return th.where(p.probs > 0, p.probs * (p.logits - q.logits), 0.0)
    return th.distributions.kl_divergence(p, q)
