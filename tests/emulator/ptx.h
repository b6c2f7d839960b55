// The twin of csrc/cuda/ptx.h, with the fragment layouts of the PTX manual.
#pragma once
#include "threads.h"

namespace patchpca {

inline char* shared_memory() { return emulator::shared; }

inline void require_tensor_cores() {}

inline uint32_t pack_f16(float low, float high) {
  auto bits = [](float x) { return uint32_t(__builtin_bit_cast(uint16_t, _Float16(x))); };
  return bits(low) | bits(high) << 16;
}

inline uint32_t pack_bf16(float low, float high) {
  auto bits = [](float x) {
    const uint32_t all = __float_as_uint(x);
    return x != x ? 0x7fffu : (all + 0x7fffu + (all >> 16 & 1)) >> 16;
  };
  return bits(low) | bits(high) << 16;
}

inline float unpack_f16(uint32_t pair, int half) {
  return __builtin_bit_cast(_Float16, uint16_t(pair >> 16 * half));
}

inline float unpack_bf16(uint32_t pair, int half) {
  return __uint_as_float(pair >> 16 * half << 16);
}
inline float unpack_tf32(uint32_t bits, int) { return __uint_as_float(bits & 0xffffe000u); }

inline float toward_zero(double x) {
  constexpr uint64_t beyond_float = (uint64_t(1) << 29) - 1;
  return float(__builtin_bit_cast(double, __builtin_bit_cast(uint64_t, x) & ~beyond_float));
}

// A register holds `Packed` neighbours along the inner dimension. Lane 4g + t has those from
// Packed · t on, and again half the dimension further, of rows g and g + 8 of A and column g of B.
template <int Packed>
void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
         float (*unpack)(uint32_t, int)) {
  struct Fragments {
    float a[4][Packed], b[2][Packed];
  } mine;
  for (int i = 0; i < Packed; ++i) {
    for (int r = 0; r < 4; ++r) mine.a[r][i] = unpack(a[r], i);
    mine.b[0][i] = unpack(b0, i);
    mine.b[1][i] = unpack(b1, i);
  }
  const Fragments* lanes = emulator::exchange(mine);
  emulator::products += threadIdx.x % 32 == 0;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int element = 0; element < 4; ++element) {
    const int lower = element / 2, col = 2 * t + element % 2;
    // Products are exact, and the sum is rounded toward zero after each half of them.
    for (int half = 0; half < 2; ++half) {
      double exact = sum[element];
      for (int k = 0; k < 4 * Packed; ++k) {
        const int holder = k / Packed, i = k % Packed;
        exact += double(lanes[4 * g + holder].a[2 * half + lower][i]) *
                 lanes[4 * col + holder].b[half][i];
      }
      sum[element] = toward_zero(exact);
    }
  }
}

inline void mma_tf32(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma<1>(sum, a, b0, b1, unpack_tf32);
}
inline void mma_f16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma<2>(sum, a, b0, b1, unpack_f16);
}
inline void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma<2>(sum, a, b0, b1, unpack_bf16);
}

inline uint16_t to_f16(float x) { return uint16_t(pack_f16(x, 0)); }

inline void team_barrier(bool second_team, unsigned threads) {
  emulator::team_threads = threads;
  const bool is_own = threadIdx.x / threads == second_team;
  emulator::yield(is_own ? emulator::Wait::kTeam : emulator::Wait::kForever);
}

template <class Pointer>
Pointer* opaque(Pointer* pointer) {
  return pointer;
}

inline float fast_sqrt(float x) { return std::sqrt(x); }
template <class Word>
void compute_here(Word&) {}
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_log(float x) { return std::log(x); }
inline float from_lane(float value, int lane) { return emulator::exchange(value)[lane]; }

}  // namespace patchpca
