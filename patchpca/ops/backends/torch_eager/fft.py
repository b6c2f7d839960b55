"""The stencil in plain torch, by FFT on tiles."""

from collections.abc import Iterator
from itertools import product
from math import isqrt

import torch
from torch import Tensor

from patchpca.geometry import gather, of_batch, spans, tile_numbers

_FFT_SIZES = sorted(base << shift for base in (4, 5, 6, 7) for shift in range(28))


def _fft_tiles(
    x: Tensor, rows: Tensor, cols: Tensor, side: int, per_pixel: int
) -> tuple[tuple[int, int], Iterator[tuple[slice, slice, slice, Tensor]]]:
    """The FFT size, and each tile's images, output rows, output columns and input spectrum."""
    halo = side - 1
    longest = max(isqrt(tile_numbers(x) // x.shape[1] ** 2), 2 * side)
    steps = []
    for size in (len(rows) - halo, len(cols) - halo):
        even_step = -(-size // -(-size // (longest - halo)))
        steps.append(next(n for n in _FFT_SIZES if n >= even_step + halo) - halo)
    shape = steps[0] + halo, steps[1] + halo
    images = max(tile_numbers(x) // (shape[0] * shape[1] * per_pixel), 1)

    def tiles() -> Iterator[tuple[slice, slice, slice, Tensor]]:
        for (batch, _), (ys, _), (xs, _) in product(
            spans(len(x), images),
            spans(len(rows) - halo, steps[0]),
            spans(len(cols) - halo, steps[1]),
        ):
            tile = gather(
                x[batch], rows[ys.start : ys.stop + halo], cols[xs.start : xs.stop + halo]
            )
            yield batch, ys, xs, torch.fft.rfft2(tile, s=shape)

    return shape, tiles()


def stencil(out: Tensor, x: Tensor, rows: Tensor, cols: Tensor, taps: Tensor, bias: Tensor) -> None:
    # An FFT rather than conv2d, which rounds to tf32 on GPUs and costs k² a pixel.
    channels, side = taps.shape[2:4]
    shape, tiles = _fft_tiles(x, rows, cols, side, channels * (channels if len(taps) > 1 else 1))
    responses_of = None
    for batch, ys, xs, spectrum in tiles:
        if responses_of is None or (len(taps) > 1 and batch != responses_of):
            responses = torch.fft.rfft2(of_batch(taps, batch), s=shape).conj_physical()
            responses_of = batch
        mixed = responses[:, :, 0] * spectrum[:, :1]
        for c in range(1, channels):
            mixed.addcmul_(responses[:, :, c], spectrum[:, c : c + 1])
        tile = torch.fft.irfft2(mixed, s=shape)[..., : ys.stop - ys.start, : xs.stop - xs.start]
        torch.add(tile, of_batch(bias, batch)[..., None, None], out=out[batch, :, ys, xs])


def stencil_taps_grad(x: Tensor, rows: Tensor, cols: Tensor, grad: Tensor) -> Tensor:
    """Each image's correlation of `grad` with the extended `x`, as (N, C, C, k, k)."""
    n, channels = x.shape[:2]
    side = len(rows) - grad.shape[2] + 1
    total = x.new_zeros((n, channels, channels, side, side))
    shape, tiles = _fft_tiles(x, rows, cols, side, channels**2)
    for batch, ys, xs, spectrum in tiles:
        weights = torch.fft.rfft2(grad[batch, :, ys, xs], s=shape).conj_physical()
        lags = torch.fft.irfft2(weights[:, :, None] * spectrum[:, None], s=shape)
        total[batch] += lags[..., :side, :side]
    return total
