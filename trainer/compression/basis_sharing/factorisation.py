"""The mathematics of Basis Sharing (arXiv 2410.03765), in float64.

A group's weights lie side by side as W, `[inputs, layers * outputs]`. It becomes `basis @ coefficients`.
"""

from fractions import Fraction

import torch
from torch import Tensor

_SMALLEST_EIGENVALUE = 7e-6
# What rounding leaves in the float32 products behind a Gram matrix.
_NOISE = 1e-5


def rank_for(inputs: int, outputs: int, layers: int, reduction: float) -> int:
    """The largest rank that removes at least `reduction` of the parameters. In floats it can come out one too low."""
    return inputs * outputs * layers * (1 - Fraction(str(reduction))) // (inputs + layers * outputs)


def factorise(weights: Tensor, gram: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The basis and coefficients of that rank whose outputs are nearest to W's, on inputs with this X'X."""
    _, _, directions = torch.linalg.svd(_whitening(gram) @ weights, full_matrices=False)
    coefficients = directions[:rank] * _signs(directions[:rank])
    # With SW = UDV', the published basis is inverse(S) U D, which is W V and needs no inverse.
    return weights @ coefficients.T, coefficients


def _signs(coefficients: Tensor) -> Tensor:
    """They are arbitrary and differ between devices, but an adapter's training depends on them."""
    return coefficients.gather(1, coefficients.abs().argmax(1, keepdim=True)).sign()


def weighted_directions(near: Tensor, passed: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """For G = `near` and WHW' = `passed`: what each direction adds to trace(W'GWH), falling, and two matrices.

    Their product P is of that rank, and PW is the nearest to W by that measure. With G = S'S and H = R'R, this is the
    SVD of SWR', found from its smaller side.
    """
    whitening = torch.linalg.cholesky(near, upper=True)
    squares, directions = torch.linalg.eigh(whitening @ passed @ whitening.T)
    kept = directions.flip(1)[:, :rank]
    return squares.flip(0).clamp_min(0), torch.linalg.solve_triangular(whitening, kept, upper=True), kept.T @ whitening


def with_plain_coefficients(basis: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """The same product, with rows of length 1 as the published factors have, so that learning rates mean the same."""
    scales = coefficients.norm(dim=1, keepdim=True) * _signs(coefficients)
    scales = scales.where(scales != 0, 1)
    return basis * scales.T, coefficients / scales


def _whitening(gram: Tensor) -> Tensor:
    """An upper triangle S with S'S = `gram`, whose diagonal is raised if need be."""
    factor, failed = torch.linalg.cholesky_ex(gram, upper=True)
    if failed:
        eigenvalues = torch.linalg.eigvalsh(gram)
        # The second floor is for inputs so large that float64 cannot add the first.
        floor = max(_SMALLEST_EIGENVALUE, 1e-13 * float(eigenvalues[-1]))
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        factor = torch.linalg.cholesky(gram + (floor - eigenvalues[0]) * identity, upper=True)
    return factor  # type: ignore[no-any-return]


def refit(weights: Tensor, gram: Tensor, basis: Tensor, coefficients: Tensor) -> Tensor:
    """The least-squares coefficients for inputs with this X'X. Where those say nothing, the old ones stay."""
    # Each column is scaled by the rounding error that it carries, so that a weak direction is not taken for noise.
    norms = (gram.diagonal() @ basis.square()).clamp_min(torch.finfo(gram.dtype).tiny).sqrt()
    projected = (basis / norms).T @ gram
    inverse = torch.linalg.pinv(projected @ (basis / norms), atol=_NOISE, hermitian=True)
    return coefficients + inverse @ projected @ (weights - basis @ coefficients) / norms[:, None]  # type: ignore[no-any-return]
