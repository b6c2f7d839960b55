// The limits and the helpers that several kernels share.
#pragma once
#include <algorithm>

#include "../args.h"

namespace patchpca {

#define PATCHPCA_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int kWarpPatches = 16, kShrinkWarps = 4;
// What every card from sm_80 on gives a block.
constexpr int kSharedLimit = 99 * 1024;

constexpr uint32_t kTf32Bits = 0xffffe000u;  // tensor cores ignore the others

// The nearest value with tf32's 10 bits of mantissa. A NaN is set apart, since the carry from its
// low bits could turn it into zero.
__device__ __forceinline__ uint32_t round_to_tf32(float x) {
  return (x == x ? __float_as_uint(x) + 0x1000u : 0x7fffffffu) & kTf32Bits;
}

}  // namespace patchpca
