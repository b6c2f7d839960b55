#include "kernels.h"

#ifdef PATCHPCA_X86
#include <immintrin.h>

// Only what follows is compiled for avx512, so the standard library's code stays portable.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512vl,fma")
#endif
#define PATCHPCA_LANES 16
#define PATCHPCA_REGISTERS 32
#define PATCHPCA_RECIPROCAL(x) _mm512_maskz_rcp14_ps(0xffff, x)
#define PATCHPCA_ROOT(x) _mm512_maskz_sqrt_ps(0xffff, x)
#define PATCHPCA_LANE_BITS(x) _mm512_movepi32_mask((__m512i)(x))
#define PATCHPCA_KERNELS kAvx512
#include "instantiate.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
