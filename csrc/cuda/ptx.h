// Everything that the kernels need of the hardware beyond plain C++ and barriers.
// tests/emulator/ptx.h is its twin for the CPU.
//
// In the fragments of the products, lane = 4g + t (PTX manual, "Matrix Fragments for mma"):
//   sum      {(g, 2t), (g, 2t+1), (g+8, 2t), (g+8, 2t+1)}
//   tf32 a   {(g, t), (g+8, t), (g, t+4), (g+8, t+4)}        b {(t, g), (t+4, g)}
//   16-bit a {(g, 2t..), (g+8, 2t..), (g, 2t+8..), (g+8, 2t+8..)}   b {(2t.., g), (2t+8.., g)}
#pragma once
#include <cuda_fp16.h>

#include <cstdint>

namespace patchpca {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// A kernel that starts with this compiles to a trap for cards before sm_80. Python refuses those.
__device__ __forceinline__ void require_tensor_cores() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  __trap();
  __builtin_unreachable();
#endif
}

#define PATCHPCA_MMA(name, shape_and_types)                                                \
  __device__ __forceinline__ void name(float(&sum)[4], const uint32_t(&a)[4], uint32_t b0, \
                                       uint32_t b1) {                                      \
    asm volatile("mma.sync.aligned." shape_and_types                                       \
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                  \
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));          \
  }
PATCHPCA_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
PATCHPCA_MMA(mma_f16, "m16n8k16.row.col.f32.f16.f16.f32")
PATCHPCA_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
#undef PATCHPCA_MMA

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float unpack_f16(uint32_t pair, int half) {
  return __half2float(__ushort_as_half(uint16_t(pair >> 16 * half)));
}

__device__ __forceinline__ uint16_t to_f16(float x) { return __half_as_ushort(__float2half_rn(x)); }

// Waits for the `threads` threads of one team in a block. Barrier 0 is that of `__syncthreads`.
__device__ __forceinline__ void team_barrier(bool second_team, unsigned threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(1 + second_team), "r"(threads) : "memory");
}

// Keeps the compiler from moving the computation of `value` into a later loop or branch.
template <class Word>
__device__ __forceinline__ void compute_here(Word& value) {
  asm volatile("" : "+r"(value));
}

// A pointer into global memory. The compiler then adds offsets to it, in one instruction each,
// and does not work out each address from the start.
template <class Pointer>
__device__ __forceinline__ Pointer* opaque(Pointer* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_sqrt(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_log(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y * 0.693147181f;
}

__device__ __forceinline__ float from_lane(float value, int lane) {
  return __shfl_sync(0xffffffffu, value, lane);
}

}  // namespace patchpca
