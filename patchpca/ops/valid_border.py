"""The rim of the "valid" border at stride 1, where each pixel averages its own set of patches.

Within p − 1 pixels of an edge the filter depends on the distance to that edge. Each side is
therefore a 1-D filter along the edge and each corner a small dense map. They are built directly,
not subtracted from the full filter, which would lose up to p² in accuracy at the corners.
"""

import torch
from torch import Tensor

from patchpca.ops.taps import lag_matrix


def rim_pays(patches_per_matrix: int, shape: tuple[int, ...], patch_size: int) -> bool:
    """Whether the rim maps exist for this (N, C, H, W), and beat working patch by patch."""
    _, channels, height, width = shape
    build_cost = 2 * (channels + 8) * patch_size**2  # in patches
    return min(height, width) >= 2 * patch_size - 1 and patches_per_matrix >= build_cost


def redo_rim(out: Tensor, x: Tensor, matrix: Tensor, offsets: Tensor) -> None:
    """Overwrite the rim of `out`, given W as (C, p, p, C, p, p) and μ − Wμ as (C, p, p)."""
    p = offsets.shape[-1]
    rim = p - 1
    a = torch.arange(p, device=x.device)
    # [y, a]: the share, in pixel y, of the patch that holds it at offset a.
    share = (a <= a[:rim, None]).to(x.dtype) / (a[:rim, None] + 1)
    source = a[:rim, None, None, None] - a[:, None] + a
    reads = source == torch.arange(2 * rim, device=x.device)[:, None, None]
    near = reads * share[:, None, :, None]  # [y, y', a, a']
    ends = [
        (slice(None, rim), slice(None, 2 * rim), near, share),
        (slice(-rim, None), slice(-2 * rim, None), near.flip(0, 1, 2, 3), share.flip(0, 1)),
    ]

    lag = lag_matrix(p, x)
    for transposed in (False, True):
        image, result, w, mu = x, out, matrix, offsets
        if transposed:
            image, result, w, mu = x.mT, out.mT, matrix.permute(0, 2, 1, 3, 5, 4), offsets.mT
        along = torch.einsum("oabicd,kbd->oaick", w, lag)
        for write, read, weights, shares in ends:
            taps = torch.einsum("oaick,yvac->oyivk", along, weights)
            windows = image[:, :, read].unfold(3, 2 * p - 1, 1)
            side = torch.einsum("oyivk,nivxk->noyx", taps, windows)
            result[:, :, write, rim:-rim] = side + (mu.mean(2) @ shares.T)[:, :, None]

    for rows, read_rows, row_weights, row_shares in ends:
        half = torch.einsum("oabicd,yvac->oyivbd", matrix, row_weights)
        for cols, read_cols, col_weights, col_shares in ends:
            dense = torch.einsum("oyivbd,xubd->oyxivu", half, col_weights)
            corner = torch.einsum("oyxivu,nivu->noyx", dense, x[:, :, read_rows, read_cols])
            out[:, :, rows, cols] = corner + row_shares @ offsets @ col_shares.T
