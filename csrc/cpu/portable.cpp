// Vectors of four floats, which every processor has. On Arm they are NEON's.
#include "kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define PATCHPCA_REGISTERS 32
// The estimate has only 8 bits, so it takes a Newton step of its own.
#define PATCHPCA_RECIPROCAL(x) (vrecpeq_f32(x) * vrecpsq_f32(x, vrecpeq_f32(x)))
#define PATCHPCA_ROOT(x) vsqrtq_f32(x)
#else
#define PATCHPCA_REGISTERS 16
#endif
#define PATCHPCA_LANES 4
#define PATCHPCA_KERNELS kPortable
#include "instantiate.h"
