"""Products with a dense basis, to float32 accuracy on tensor cores.

Each operand is split into two tf32 halves, and three products replace one. The basis is split ahead
of time, and its mean becomes the very last component.
"""

import triton
import triton.language as tl

from patchpca.kernels.sizes import jit_for_any_size
from patchpca.kernels.tiles import INTERPRETED, to_tf32

STEP = tl.constexpr(32)  # the most numbers that a product takes at once


@triton.jit
def by_steps(row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The offset in a matrix that is stored STEP columns at a time, as a product reads it."""
    return (column // STEP * ROWS + row) * STEP + column % STEP


@triton.jit
def _store_halves(to: tl.tensor, values: tl.tensor, HALF: tl.constexpr) -> None:
    high = to_tf32(values)
    tl.store(to, high)
    tl.store(to + HALF, to_tf32(values - high))


@jit_for_any_size()
def split_basis_kernel(
    analysis: tl.tensor, synthesis: tl.tensor, vectors: tl.tensor, mean: tl.tensor,
    eigenvalues: tl.tensor, basis: tl.tensor, components: tl.int32, CHANNELS: tl.constexpr,
    PATCH: tl.constexpr, D: tl.constexpr, M: tl.constexpr,
) -> None:  # fmt: skip
    """Split STEP × STEP numbers of the basis, which is padded with zeros to D × M.

    `analysis` gets both halves of its transpose, and `synthesis` both halves of the basis itself.
    `vectors` gets the mean, and then the eigenvalues.
    """
    first_number, first_j = tl.program_id(0) % (D // STEP), tl.program_id(0) // (D // STEP)
    place, j = first_number * STEP + tl.arange(0, STEP), first_j * STEP + tl.arange(0, STEP)
    in_patch, kept = place < CHANNELS * PATCH * PATCH, j < components
    pixel = place // CHANNELS
    number = (place % CHANNELS * PATCH + pixel % PATCH) * PATCH + pixel // PATCH
    centre = tl.load(mean + number, in_patch, 0.0)
    if first_j == 0:
        tl.store(vectors + place, centre)
    if first_number == 0:
        tl.store(vectors + D + j, tl.load(eigenvalues + j, kept, 0.0))

    place, j = place[:, None], j[None, :]
    axes = tl.load(basis + number[:, None] * components + j, in_patch[:, None] & kept[None, :], 0.0)
    _store_halves(analysis + by_steps(j, place, M), axes, D * M)
    axes = tl.where(j == M - 1, centre[:, None], axes)
    _store_halves(synthesis + by_steps(place, j, D), axes, D * M)


@triton.jit
def _halves(values: tl.tensor) -> tl.tuple:
    """The part of each number that tensor cores read, and the part that they ignore."""
    if INTERPRETED:
        high = (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        return high, values - high
    # Triton would repeat plain arithmetic for each product that uses it.
    return tl.inline_asm_elementwise(
        "and.b32 $0, $2, 0xffffe000; sub.f32 $1, $2, $0;",
        "=&f,=&f,f", [values], (tl.float32, tl.float32), is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def product(
    rows: tl.tensor, mean: tl.tensor, basis: tl.tensor, depth: tl.tensor, FIRST: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, NUMBERS: tl.constexpr, BLOCK: tl.constexpr,
    SPARE: tl.constexpr, AT_ONCE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Multiply by a split basis of DEPTH × COLUMNS, and return BLOCK columns from FIRST on.

    A second block comes with them if only SPARE columns would be left. With a `mean`, each of
    `rows` points at a run of NUMBERS to centre. With None, the rows are stored `by_steps`. `depth`
    is DEPTH at run time, because the compiler would unroll a loop of known length, and then spill.
    """
    END: tl.constexpr = COLUMNS if COLUMNS - FIRST <= BLOCK + SPARE else FIRST + BLOCK
    in_step = tl.arange(0, AT_ONCE)
    rows = rows[:, None] + in_step[None, :]
    basis += in_step[:, None] + FIRST * STEP
    # Tensor cores round toward zero as they add, so the small terms are kept out of the large sum.
    sums: tl.tuple = ()
    for start in tl.static_range(FIRST, END, BLOCK):
        zeros = tl.zeros([rows.shape[0], min(BLOCK, END - start)], tl.float32)
        sums += ((zeros, zeros),)
    for k in range(0, DEPTH if INTERPRETED else depth, AT_ONCE):
        offset = 0 if AT_ONCE == STEP else k // AT_ONCE % 2 * AT_ONCE
        if mean is None:
            high, low = _halves(tl.load(rows + (k - offset) * rows.shape[0] + offset))
        else:
            pixels = tl.load(rows + k, in_step[None, :] < NUMBERS - k, 0.0)
            high, low = _halves(pixels - tl.load(mean + k + in_step[None, :]))
        added: tl.tuple = ()
        for i in tl.static_range(len(sums)):
            large, small = sums[i]
            at = basis + ((k - offset) * COLUMNS + offset)
            at += (i * BLOCK + tl.arange(0, large.shape[1])[None, :]) * STEP
            basis_high, basis_low = tl.load(at), tl.load(at + DEPTH * COLUMNS)
            small = tl.dot(high, basis_low, small, input_precision="tf32")
            small = tl.dot(low, basis_high, small, input_precision="tf32")
            added += ((tl.dot(high, basis_high, large, input_precision="tf32"), small),)
        sums = added
    blocks: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        blocks += (sums[i][0] + sums[i][1],)
    return blocks
