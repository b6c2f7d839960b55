"""`noise.estimator.network` as two kernels: its layers, and the pooling of each plane's rows."""

import triton
import triton.language as tl

from patchpca.kernels.sizes import jit_for_any_size

TILE = tl.constexpr(32)  # the rows of a program, and the inputs and the outputs of one product


@triton.jit
def _product(
    total: tl.tensor, rows: tl.tensor, inputs: tl.tensor, weights: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Adds to `total`. `rows` is a column of pointers, and `weights` a row of them."""
    for first in range(0, inputs, TILE):
        across, down = first + tl.arange(0, TILE)[None, :], first + tl.arange(0, TILE)[:, None]
        x = tl.load(rows + across, across < inputs, 0.0)
        matrix = tl.load(weights + down, (down < inputs) & wanted, 0.0)
        total = tl.dot(x, matrix, total, input_precision="ieee")
    return total


@triton.jit
def _layer(
    to: tl.tensor, rows: tl.tensor, more: tl.tensor, count: tl.tensor, layer: tl.tuple,
    HIDDEN: tl.constexpr,
) -> None:  # fmt: skip
    """Its first `count` inputs are in `rows`, and any others in `more`."""
    weight, bias, outputs, inputs = layer
    for first in range(0, outputs, TILE):
        output = first + tl.arange(0, TILE)[None, :]
        wanted, weights = output < outputs, weight + output * inputs
        total = tl.zeros([TILE, TILE], tl.float32) + tl.load(bias + output, wanted, 0.0)
        total = _product(total, rows, count, weights, wanted)
        if HIDDEN:
            total *= tl.sigmoid(total)
        else:
            total = _product(total, more, inputs - count, weights + count, wanted)
        tl.store(to + output, total, wanted)
    tl.debug_barrier()  # other threads of the program read these outputs next


@jit_for_any_size()
def network_kernel(
    out: tl.tensor, hidden: tl.tensor, rows: tl.tensor, count: tl.int32,
    first: tl.tensor, first_bias: tl.tensor, width: tl.int32, inputs: tl.int32,
    second: tl.tensor, second_bias: tl.tensor, last: tl.tensor, last_bias: tl.tensor,
    outputs: tl.int32,
) -> None:  # fmt: skip
    """`out` and `hidden` have room for whole tiles, so only the reading stops at `count`."""
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    rows, hidden = rows + tl.minimum(row, count - 1) * inputs, hidden + row * 2 * width
    _layer(hidden, rows, rows, inputs, (first, first_bias, width, inputs), True)
    _layer(hidden + width, hidden, hidden, width, (second, second_bias, width, width), True)
    layer = last, last_bias, outputs, inputs + width
    _layer(out + row * outputs, rows, hidden + width, inputs, layer, False)


@jit_for_any_size()
def pooled_kernel(
    pooled: tl.tensor, out: tl.tensor, usable: tl.tensor, count: tl.int32, HEADS: tl.constexpr,
    VALUES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of one plane, whose `count` rows are at most `ROWS`."""
    plane, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    row, value = tl.arange(0, ROWS)[:, None], tl.arange(0, VALUES)
    exists, own = row < count, out + (plane * count + row) * (HEADS + VALUES)
    scores = tl.load(own + head, exists & tl.load(usable + plane * count + row, exists, 0), -1e30)
    weights = tl.where(exists, tl.exp(scores - tl.max(scores)), 0.0)
    values = tl.load(own + HEADS + value[None, :], exists, 0.0)
    means = tl.sum(weights * values, 0) / tl.sum(weights)
    tl.store(pooled + (plane * HEADS + head) * VALUES + value, means)
