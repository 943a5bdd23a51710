"""Agreement of two models' final-layer neural tangent kernels.

For a linear head on features F, that kernel is classes x (F F' + 1). Centring removes the constant
and normalising the factor, which leaves linear CKA of F: no autograd is needed.
"""

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]
_Matrix = NDArray[np.float64]

FEWEST_ROWS = 4


def agreement(own: Rows, other: Rows, *, unbiased: bool = False) -> float | None:
    """The centred, Frobenius-normalised alignment; 1 for kernels equal up to scale.

    None when the site's own rows can tell nothing: too few, or constant. Few rows of many features
    look aligned whatever they hold, which `unbiased` corrects.
    """
    if len(own) < FEWEST_ROWS or _constant(own):
        return None
    if not np.isfinite(other).all() or _constant(other):
        return 0.0
    x, y = (rows - rows.mean(axis=0, dtype=np.float64) for rows in (own, other))
    product = _unbiased_product if unbiased else _product
    xx, yy = product(x, x), product(y, y)
    if xx <= 0:
        return None
    return float(np.clip(product(x, y) / np.sqrt(xx * yy), -1, 1)) if yy > 0 else 0.0


def _constant(rows: Rows) -> bool:
    return bool(np.abs(rows - rows[0]).max() <= 1e-6 * np.abs(rows).max())


def _product(x: _Matrix, y: _Matrix) -> float:
    """The inner product of x x' and y y', in whichever space is smaller."""
    if len(x) < x.shape[1]:
        return float(((x @ x.T) * (y @ y.T)).sum())
    return float(((x.T @ y) ** 2).sum())


def _unbiased_product(x: _Matrix, y: _Matrix) -> float:
    """The U-statistic for HSIC, up to a constant, for centred features."""
    n = len(x)
    dx, dy = (x**2).sum(axis=1), (y**2).sum(axis=1)
    return float(_product(x, y) - n / (n - 2) * dx @ dy + dx.sum() * dy.sum() / (n - 1) / (n - 2))
