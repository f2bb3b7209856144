"""A perceptron's first derivatives by hand. For small networks, autograd's overhead is most of its time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch as th
from torch import nn


class Pass:
    """
    A batch's way through a perceptron. Changes of outputs have the shape ``(n_samples, n_vectors, width)``.

    :param layers: Linear layers, with a tanh or a ReLU between each two.
    :param inputs: Of shape ``(n_samples, n_features)``.
    """

    @th.no_grad()
    def __init__(self, layers: Sequence[Any], inputs: th.Tensor):
        self.linears: Sequence[nn.Linear] = layers[::2]
        #: What each linear layer was given, and the derivative of each activation.
        self.inputs, self.slopes = [inputs], []
        for linear, activation in zip(self.linears, layers[1::2], strict=False):
            if isinstance(activation, nn.Tanh):
                # tanh(x) = 2 sigmoid(2x) - 1, and torch's sigmoid is three times as fast on a CPU.
                hidden = th.addmm(linear.bias, inputs, linear.weight.T, beta=2, alpha=2).sigmoid_()
                inputs = hidden.add_(hidden).sub_(1)
                self.slopes.append(th.addcmul(inputs.new_ones(()), inputs, inputs, value=-1))
            else:
                inputs = th.addmm(linear.bias, inputs, linear.weight.T).relu_()
                self.slopes.append(inputs.sign())
            self.inputs.append(inputs)
        self.outputs = th.addmm(self.linears[-1].bias, inputs, self.linears[-1].weight.T)

    def push(self, vectors: Mapping[Any, th.Tensor]) -> th.Tensor:
        """``J v``: how the outputs move along vectors, given as ``(n_vectors, n_elements)`` for each parameter."""
        change = th.empty(0)
        for depth, (linear, inputs) in enumerate(zip(self.linears, self.inputs, strict=True)):
            weights = vectors[linear.weight].reshape(-1, linear.in_features)
            direct = th.addmm(vectors[linear.bias].flatten(), inputs, weights.T).view(-1, linear.out_features)
            if depth > 0:
                change.mul_(self.slopes[depth - 1][:, None])
                direct.addmm_(change.view(-1, linear.in_features), linear.weight.T)
            change = direct.view(len(inputs), -1, linear.out_features)
        return change

    def pull(self, change: th.Tensor) -> Iterator[tuple[Any, th.Tensor]]:
        """``J^T change``: each parameter with its gradients, of shape ``(n_vectors, n_elements)``."""
        n_samples, n_vectors, _ = change.shape
        for depth, linear in reversed(list(enumerate(self.linears))):
            yield linear.weight, (change.view(n_samples, -1).T @ self.inputs[depth]).view(n_vectors, -1)
            yield linear.bias, change.sum(dim=0)
            if depth > 0:
                change = (change @ linear.weight).mul_(self.slopes[depth - 1][:, None])
