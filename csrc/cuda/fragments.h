// The operands of 16-bit tensor-core products, as the separable rule uses them.
#pragma once
#include "common.h"

namespace patchpca {

// The right-hand operands of two neighbouring products, for one lane: a single 16-byte load.
struct alignas(16) OperandPair {
  uint32_t of[2][2];
};

template <bool Bf16>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  return Bf16 ? pack_bf16(low, high) : pack_f16(low, high);
}

// A lane's part of the 16×16 matrix whose element (inner, outer) is `element(inner, outer)`.
template <bool Bf16, class Element>
__device__ __forceinline__ OperandPair operand_pair(unsigned lane, Element element) {
  OperandPair pair;
  PATCHPCA_EACH(k, 4) {
    const unsigned inner = lane % 4 * 2 + k % 2 * 8, outer = lane / 4 + k / 2 * 8;
    pair.of[k / 2][k % 2] = pack<Bf16>(element(inner, outer), element(inner + 1, outer));
  }
  return pair;
}

// Two neighbouring tiles of sums, as the 16-bit left-hand operand of the next product.
template <bool Bf16>
__device__ __forceinline__ void as_operand(uint32_t (&operand)[4], const float (*tiles)[4]) {
  PATCHPCA_EACH(i, 4) {
    const float* pair = tiles[i / 2] + i % 2 * 2;
    operand[i] = pack<Bf16>(pair[0], pair[1]);
  }
}

template <bool Bf16>
__device__ __forceinline__ void multiply_pair(float (*tiles)[4], const uint32_t (&left)[4],
                                              const OperandPair right) {
  PATCHPCA_EACH(i, 2) {
    if constexpr (Bf16) {
      mma_bf16(tiles[i], left, right.of[i][0], right.of[i][1]);
    } else {
      mma_f16(tiles[i], left, right.of[i][0], right.of[i][1]);
    }
  }
}

}  // namespace patchpca
