"""The natural gradients of the return and of each cost. The optimal step lies in their span."""

from dataclasses import dataclass

import numpy as np
import torch as th

from sb3_cpo.trust_region.fisher import FisherProduct

#: Eigenvalues below this share of the largest are single-precision rounding.
RANK_TOLERANCE = 1e-5
#: The most inputs for which a preconditioned solver takes more than its two steps.
FEW_FEATURES = 8


@dataclass(frozen=True)
class Directions:
    """
    With ``G`` the gradients scaled to unit length, the return's first, and ``V = H^-1 G``:

    :param vectors: ``V``, of shape ``(1 + n_costs, n_parameters)``.
    :param lengths: The gradients' lengths, measured with ``H^-1``; 0 for a gradient that is zero.
    :param slopes: ``G V^T``, each quantity's sampled slope along each direction.
    :param noise: The part of ``slopes`` that comes from meeting the same sampling noise twice.
    :param basis: Columns of coefficients for ``V`` that make steps orthonormal under ``H``.
    """

    vectors: th.Tensor
    lengths: np.ndarray
    slopes: np.ndarray
    noise: np.ndarray
    basis: np.ndarray

    def in_units(self, slopes: np.ndarray) -> np.ndarray:
        """``slopes`` in the units of the return and the limits, along the orthonormal coordinates."""
        return self.lengths[:, None] * slopes @ self.basis

    def to_parameters(self, step: np.ndarray) -> th.Tensor:
        """The change of the parameters for a step in the orthonormal coordinates."""
        return th.as_tensor(self.basis @ step).to(self.vectors) @ self.vectors


def significant_eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of a symmetric matrix that are clearly positive, and their eigenvectors as columns."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    kept = values > RANK_TOLERANCE * max(values[-1], 0)
    return values[kept], vectors[:, kept]


def default_steps(preconditioner: FisherProduct | None, is_small: bool, n_features: int) -> int:
    """How many conjugate-gradient steps are worth their time."""
    if not preconditioner:
        return 10 if is_small else 6
    # On few inputs the hidden units nearly repeat each other, and the preconditioner is far from exact.
    return 6 if is_small and n_features <= FEW_FEATURES else 2


def natural_gradients(
    gradients: th.Tensor,
    fisher: FisherProduct,
    damping: float,
    max_steps: int,
    preconditioner: FisherProduct | None = None,
) -> th.Tensor:
    """
    Solve ``(F + damping) x = gradient`` for each row by conjugate gradients, as one block-diagonal system.

    The rows then share each pass over the batch. They also all get the same linear map however early the solver
    stops, so that sums and differences of solutions are solutions. No number leaves the device.
    """
    solution, direction, residual = th.zeros_like(gradients), th.zeros_like(gradients), gradients
    size = least = gradients.new_zeros(())
    for step in range(max_steps):
        guess = preconditioner(residual) if preconditioner else residual
        size, last_size = (residual * guess).sum(), size
        # Stand still at the precision of float32: beyond it the solver would divide rounding by rounding.
        least = least if step else 1e-12 * size
        direction = guess + th.where(last_size > least, size / last_size, 0) * direction
        product = fisher(direction) + damping * direction
        curvature = (direction * product).sum()
        length = th.where((size > least) & (curvature > 0), size / curvature, 0)
        solution, residual = solution + length * direction, residual - length * product
    return solution


def find_directions(halves: th.Tensor, solve: FisherProduct, fisher: FisherProduct, damping: float) -> Directions:
    """
    :param halves: The gradients on two halves of the rollout, of shape ``(2, 1 + n_costs, n_parameters)``.
    :param solve: An approximate product with ``(F + damping)^-1``.
    :param fisher: The product with ``F``. It measures the directions, which keeps the step right when they are rough.
    """
    sizes = halves.double().norm(dim=(0, 2))
    first, second = (halves / th.where(sizes > 0, sizes, 1.0)[:, None]).float()
    gradients = th.cat([first + second, first - second]) / 2
    solutions = solve(gradients)
    products = (gradients.double() @ solutions.double().T).cpu().numpy()

    n = len(sizes)
    lengths = np.sqrt(np.maximum(products.diagonal()[:n], 0))
    scale = np.divide(1, lengths, out=np.zeros(n), where=lengths > 0)
    vectors = solutions[:n] * th.as_tensor(scale).to(solutions)[:, None]
    gram = (vectors.double() @ (fisher(vectors) + damping * vectors).double().T).cpu().numpy()
    values, axes = significant_eigenpairs(gram)
    return Directions(
        vectors=vectors,
        lengths=lengths * sizes.cpu().numpy(),
        slopes=products[:n, :n] * np.outer(scale, scale),
        noise=products[n:, n:] * np.outer(scale, scale),
        basis=axes / np.sqrt(values),
    )
