"""The separable rule's arithmetic on tensor cores, for a row of patches.

Each row of the basis is symmetric or antisymmetric. So a patch is folded into the sums and the
differences of its mirrored rows, and each of the two gives 32 coefficients by a 32×32 product. A
*group* is one such half of one channel: group 2c has the sums, and group 2c + 1 the differences.

Whatever scales with the image is tf32 or bf16, which have float32's range. Only logarithms go in as
fp16. The noise profile is part of both bases, and the biases are products too, so that no vector
of weights has to stay in registers.
"""

import triton
import triton.language as tl

from patchpca.kernels.cells import (
    CELL,
    HALF,
    as_patches,
    overlap_sum,
    read_place,
    written_place,
)
from patchpca.kernels.tiles import INTERPRETED, reciprocal, to_tf32
from patchpca.rules import separable

ENERGY_FLOOR = tl.constexpr(separable.ENERGY_FLOOR)
ENERGY_LIMIT = tl.constexpr(separable.SCORE_LIMIT**2)
FEATURES = tl.constexpr(separable.FEATURES)
ROOT_OF_OWN_SHARE = tl.constexpr(separable.OWN_SHARE**0.5)
SMALLEST_NOISE = tl.constexpr(separable.SMALLEST_NOISE)
BIAS_ROWS = tl.constexpr(16)  # the shortest product


@triton.jit
def _to_bf16(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which cannot multiply bfloat16, so the rounded value stays float32
        bits = x.to(tl.int32, bitcast=True)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True)
        result = tl.where(x == x, rounded, x)
    else:
        result = x.to(tl.bfloat16)
    return result


@triton.jit
def _nearly_tf32(x: tl.tensor) -> tl.tensor:
    """Like `to_tf32`, but it may lose a NaN, and lets the tensor cores cut the low bits."""
    if INTERPRETED:
        return to_tf32(x)
    return (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.log(x)
    return 0.6931471805599453 * tl.inline_asm_elementwise(
        "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _components(group: tl.tensor) -> tl.tensor:
    """Where a group's coefficients are among the rule's 64·C."""
    j = tl.arange(0, HALF)
    return group // 2 * (2 * HALF) + group % 2 * 8 + j // 8 * 16 + j % 8


@triton.jit
def _atoms(half: tl.tensor, component: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The basis multiplied out, at rows 0 to 3 of a patch. A patch's mean has no atom."""
    u, v = component // 8 % 8, component % 8
    across = tl.load(half + v * CELL + tl.minimum(x, 7 - x))
    across = tl.where((x >= CELL) & (v % 2 == 1), -across, across)
    return tl.where(u + v == 0, 0.0, tl.load(half + u * CELL + y) * across)


@triton.jit
def _bias_matrix(bias: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, BIAS_ROWS)[:, None] == 0, bias[None, :], 0.0).to(tl.float16)


@triton.jit
def analysis_weights(rule: tl.tuple, group: tl.tensor) -> tl.tuple:
    analysis, _, profile, pool, _, _ = rule
    component = _components(group)
    y, x = read_place(tl.arange(0, HALF)[:, None])
    noise = tl.maximum(tl.load(profile + component), SMALLEST_NOISE)[None, :]
    pooling = tl.load(pool + component[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :])
    return to_tf32(_atoms(analysis, component[None, :], y, x) / noise), _to_bf16(pooling)


@triton.jit
def synthesis_weights(rule: tl.tuple, group: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    _, synthesis, profile, _, head, head_bias = rule
    component = _components(group)
    y, x = written_place(tl.arange(0, HALF)[None, :])
    noise = tl.maximum(tl.load(profile + component), SMALLEST_NOISE)[:, None]
    at = tl.arange(0, FEATURES)[:, None] * (CHANNELS * 2 * HALF) + component[None, :]
    return (
        tl.load(head + at).to(tl.float16),
        _bias_matrix(tl.load(head_bias + component)),
        _to_bf16(_atoms(synthesis, component[:, None], y, x) * noise),
    )


@triton.jit
def layer_weights(hidden: tl.tensor, hidden_bias: tl.tensor, layer: tl.constexpr) -> tl.tuple:
    f = tl.arange(0, FEATURES)
    matrix = tl.load(hidden + (layer * FEATURES + f[:, None]) * FEATURES + f[None, :])
    return matrix.to(tl.float16), _bias_matrix(tl.load(hidden_bias + layer * FEATURES + f))


@triton.jit
def sigma_factors(sigma: tl.tensor) -> tl.tuple:
    """1/σ, and a factor that is 1, or 0 where σ is infinite. Both are (PATCHES, 1)."""
    finite = tl.where(sigma == float("inf"), 0.0, tl.where(sigma == sigma, 1.0, sigma))
    return reciprocal(tl.maximum(sigma, SMALLEST_NOISE))[:, None], finite[:, None]


@triton.jit
def analyse(folded: tl.tensor, row: tl.tensor, atoms: tl.tensor, SUMS: tl.constexpr) -> tl.tensor:
    """A group's coefficients, over their profile."""
    if SUMS:  # only these hold the patch's brightness
        patches = _nearly_tf32(as_patches(folded, row, True))
    else:  # these also carry any NaN into the result
        patches = as_patches(to_tf32(folded), row, False)
    return tl.dot(patches, atoms, input_precision="tf32")


@triton.jit
def add_energies(
    pooled: tl.tensor, coefficients: tl.tensor, pooling: tl.tensor, inverse_sigma: tl.tensor
) -> tl.tensor:
    z = coefficients * inverse_sigma
    return tl.dot(_to_bf16(tl.minimum(z * z, ENERGY_LIMIT)), pooling, pooled)


@triton.jit
def _affine(features: tl.tuple, matrix: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return tl.dot(features[0], matrix, tl.dot(features[1], bias))


@triton.jit
def hidden_features(pooled: tl.tensor, layers: tl.tuple, finite: tl.tensor) -> tl.tuple:
    """The operands of the head and of its bias."""
    ones = tl.broadcast_to(finite, [finite.numel, BIAS_ROWS]).to(tl.float16)
    h = _log(pooled + ENERGY_FLOOR)
    for layer in tl.static_range(len(layers)):
        h += tl.maximum(_affine((h.to(tl.float16), ones), layers[layer][0], layers[layer][1]), 0.0)
    return (h * finite).to(tl.float16), ones


@triton.jit
def synthesise(
    coefficients: tl.tensor, row: tl.tensor, weights: tl.tuple, inverse_sigma: tl.tensor,
    features: tl.tuple,
) -> tl.tensor:  # fmt: skip
    """The part of a group that is noise, as a folded row of cells."""
    head, head_bias, atoms = weights
    t = _affine(features, head, head_bias)
    own = coefficients * (inverse_sigma * ROOT_OF_OWN_SHARE)
    noise = coefficients * reciprocal(own * own + (t * t + 1))
    return overlap_sum(tl.dot(_to_bf16(noise), atoms), row)
