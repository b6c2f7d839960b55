#include "kernels.h"

#ifdef PATCHPCA_X86
#include <immintrin.h>

// Only what follows is compiled for avx2, so the standard library's code stays portable.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif
#define PATCHPCA_LANES 8
#define PATCHPCA_REGISTERS 16
#define PATCHPCA_ROOT(x) _mm256_sqrt_ps(x)
#define PATCHPCA_LANE_BITS(x) _mm256_movemask_ps((__m256)(x))
#define PATCHPCA_KERNELS kAvx2
#include "instantiate.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
