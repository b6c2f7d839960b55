"""`stencil`, and a prior at stride 1 as one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from patchpca.ops.exportable.indices import inside, positions, selected
from patchpca.ops.exportable.patches import shrink
from patchpca.ops.taps import lag_matrix
from patchpca.rules.fixed import FixedRule, wiener_gain
from patchpca.support.torch_private import example_shape


def stencil(x: Tensor, taps: Tensor, bias: Tensor, border: str, shared: bool = False) -> Tensor:
    """`ops.stencil`, on arguments that have been checked.

    `shared` says that the graph will only ever get one filter for the whole batch.
    """
    _, c, _, k, _ = example_shape(taps)
    n, _, height, width = x.shape
    if border == "zero":
        extended = F.pad(x, (k // 2,) * 4)
    else:
        rows, cols = (
            inside(positions(-(k // 2), size + (k - 1), x), size, border)
            for size in (height, width)
        )
        extended = selected(x, rows, cols)
    if shared:
        return F.conv2d(extended, taps.reshape(c, c, k, k), bias.reshape(c))

    # A convolution with a group for each image would fix the size of the batch. Here one matrix
    # product applies each column of the taps, and its results are shifted into place.
    windows = (positions(0, k, x)[:, None] + positions(0, height, x)).flatten()
    stacked = extended.index_select(2, windows).reshape(n, c * k, -1)
    by_column = taps.permute(0, 4, 1, 2, 3).reshape(-1, k * c, c * k) @ stacked
    columns = by_column.reshape(n, k * c, height, width + (k - 1)).split(c, 1)
    shifted = (column.narrow(3, shift, width) for shift, column in enumerate(columns))
    return sum(shifted, bias[:, :, None, None])


def prior_filter(
    x: Tensor, sigma: Tensor, rule: FixedRule, p: int, border: str, shared: bool
) -> Tensor:
    """`shrink` at stride 1 for one σ an image. The graph itself makes the taps from σ."""
    mean, eigenvalues, basis = rule
    c, k = example_shape(x)[1], 2 * p - 1
    matrix = (basis * wiener_gain(eigenvalues, sigma.flatten(2))) @ basis.T
    bias = (mean - matrix @ mean).reshape(-1, c, p * p).mean(2)
    pairs = matrix.reshape(-1, p, p, c, p, p).permute(0, 3, 1, 4, 2, 5).reshape(-1, p * p, p * p)
    lag = lag_matrix(p, x).flatten(1)
    taps = (lag @ pairs @ lag.T).reshape(-1, c, c, k, k)
    out = stencil(x, taps, bias, "zero" if border == "valid" else border, shared)
    return _with_valid_rim(out, x, sigma, rule, p - 1) if border == "valid" and p > 1 else out


def _with_valid_rim(out: Tensor, x: Tensor, sigma: Tensor, rule: FixedRule, rim: int) -> Tensor:
    """Fewer patches cover the pixels near an edge, so those are done patch by patch."""
    for dim in (2, 3):
        before = (slice(None),) * dim
        first = shrink(x[*before, : 2 * rim], sigma, rule, 1, "valid")[*before, :rim]
        last = shrink(x[*before, -2 * rim :], sigma, rule, 1, "valid")[*before, -rim:]
        pixel = positions(0, x.shape[dim], x)
        # On a short side the two rims overlap, and either is right.
        part = (pixel >= rim).long() * (1 + (pixel + rim >= x.shape[dim]).long())
        out = torch.cat([first, out, last], dim).index_select(dim, pixel + part * rim)
    return out
