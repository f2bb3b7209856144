"""Products with the Fisher matrix, the Hessian of the mean KL. Each takes and returns ``(n_vectors, n_parameters)``."""

from collections.abc import Callable, Sequence

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_cpo.perceptron import Pass
from sb3_cpo.structure import actor_layers, flat_features, is_stock_mlp
from sb3_cpo.trust_region.divergence import frozen_distribution, mean_kl

FisherProduct = Callable[[th.Tensor], th.Tensor]

#: The Fisher information of a Gaussian's ``log_std``, the only parameter outside a stock MLP's layers.
LOG_STD_FISHER = 2.0
#: The widest layer that is preconditioned, and the least damping, which keeps the preconditioner finite.
MAX_FACTOR_SIZE, MIN_DAMPING = 1024, 1e-4
#: The most logits that are preconditioned. It takes a square matrix of that size for each sample.
MAX_LOGITS = 64


def make_fisher_product(
    policy: ActorCriticPolicy, parameters: Sequence[nn.Parameter], observations: PyTorchObs
) -> "MlpFisher | AutogradFisher":
    """The fastest Fisher product for this policy, on these observations."""
    return (MlpFisher if is_stock_mlp(policy) else AutogradFisher)(policy, parameters, observations)


def flat_gradient(output: th.Tensor, parameters: Sequence[nn.Parameter], create_graph: bool = False) -> th.Tensor:
    """The gradient as one vector, with zeros for parameters that the output does not use. The graph is kept."""
    gradients = th.autograd.grad(
        output, parameters, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return th.cat([gradient.reshape(-1) for gradient in gradients])


class AutogradFisher:
    """For any policy, by differentiating the KL twice."""

    def __init__(self, policy: ActorCriticPolicy, parameters: Sequence[nn.Parameter], observations: PyTorchObs):
        self.parameters = parameters
        kl = mean_kl(frozen_distribution(policy, observations), policy.get_distribution(observations))
        self.kl_gradient = flat_gradient(kl, parameters, create_graph=True)

    def __call__(self, vectors: th.Tensor) -> th.Tensor:
        return th.stack([flat_gradient(self.kl_gradient @ vector, self.parameters) for vector in vectors])

    def preconditioner(self, damping: float) -> None:
        """None is known for an arbitrary network."""


class MlpFisher:
    """
    For a stock MLP, as ``J^T M J``: ``J`` is the network's Jacobian and ``M`` the Fisher matrix of its outputs.

    The activations are computed once. All vectors then go forward and back together, in a few matrix products.
    """

    @th.no_grad()
    def __init__(self, policy: ActorCriticPolicy, parameters: Sequence[nn.Parameter], observations: PyTorchObs):
        self.parameters = parameters
        self.batch = Pass(actor_layers(policy), flat_features(policy, observations))
        self.output_fisher = _output_fisher(policy, self.batch.outputs[:, None])
        self.n_logits = 0 if isinstance(policy.action_space, spaces.Box) else self.batch.outputs.shape[1]

    def _split(self, vectors: th.Tensor) -> dict[th.Tensor, th.Tensor]:
        return dict(zip(self.parameters, vectors.split([p.numel() for p in self.parameters], dim=1), strict=True))

    @th.no_grad()
    def __call__(self, vectors: th.Tensor) -> th.Tensor:
        parts = self._split(vectors)
        products = dict(self.batch.pull(self.output_fisher(self.batch.push(parts)) / len(self.batch.outputs)))
        return th.cat([products[p] if p in products else LOG_STD_FISHER * part for p, part in parts.items()], dim=1)

    @th.no_grad()
    def preconditioner(self, damping: float) -> FisherProduct | None:
        """
        An approximate inverse of ``F + damping``, unless a layer is too wide for that to pay.

        Each layer's block of ``F`` is taken as the Kronecker product of its inputs' second moments and of the Fisher
        matrix of its outputs (Martens and Grosse, 2015), which is passed back as a mean (Botev et al., 2017).
        """
        batch, n_samples = self.batch, len(self.batch.outputs)
        if max(max(linear.weight.shape) for linear in batch.linears) > MAX_FACTOR_SIZE or self.n_logits > MAX_LOGITS:
            return None
        outputs = self.output_fisher(th.eye(batch.outputs.shape[1]).to(batch.outputs)[None]).mean(dim=0)
        blocks = []
        for depth, linear in reversed(list(enumerate(batch.linears))):
            inputs = nn.functional.pad(batch.inputs[depth], (0, 1), value=1.0)
            (left_values, left), (right_values, right) = (
                _eigenpairs(outputs),
                _eigenpairs(inputs.T @ inputs / n_samples),
            )
            # Each layer can make much the same change of the outputs, which blocks of their own do not see.
            values = len(batch.linears) * th.outer(left_values, right_values)
            blocks.append((linear, left, right, values + max(damping, MIN_DAMPING)))
            if depth > 0:
                slopes = batch.slopes[depth - 1]
                outputs = (linear.weight.T @ outputs @ linear.weight) * (slopes.T @ slopes / n_samples)

        def solve(vectors: th.Tensor) -> th.Tensor:
            parts = self._split(vectors)
            solved: dict[th.Tensor, th.Tensor] = {}
            for linear, left, right, values in blocks:
                block = th.cat([parts[linear.weight].view(-1, *linear.weight.shape), parts[linear.bias][..., None]], 2)
                block = left @ (left.T @ block @ right / values) @ right.T
                solved.update({linear.weight: block[..., :-1].flatten(1), linear.bias: block[..., -1]})
            return th.cat([solved.get(p, part / (LOG_STD_FISHER + damping)) for p, part in parts.items()], dim=1)

        return solve


def _eigenpairs(matrix: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Those of a positive semi-definite matrix. The shift is for the solver, which fails on zeros and denormals."""
    shift = 1e-7 * matrix.diagonal().max().clamp(min=1e-18) * th.eye(len(matrix)).to(matrix)
    values, vectors = th.linalg.eigh(matrix + shift)
    return values.clamp(min=0), vectors


def _output_fisher(policy: ActorCriticPolicy, outputs: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
    """The product with the Fisher matrix of the mean or the logits."""
    space = policy.action_space
    if isinstance(space, spaces.Box):
        precision = th.exp(-2 * policy.log_std)
        return lambda change: precision * change
    if isinstance(space, spaces.MultiBinary):
        variance = th.sigmoid(outputs) * th.sigmoid(-outputs)
        return lambda change: variance * change
    sizes = space.nvec.tolist() if isinstance(space, spaces.MultiDiscrete) else [outputs.shape[-1]]
    probs = [logits.softmax(dim=-1) for logits in outputs.split(sizes, dim=-1)]
    return lambda change: th.cat(
        [p * (x - (p * x).sum(dim=-1, keepdim=True)) for p, x in zip(probs, change.split(sizes, dim=-1), strict=True)],
        dim=-1,
    )
