#include "kernels.h"

#define PATCHPCA_LANES 4
#define PATCHPCA_KERNELS kPortable
#include "instantiate.h"
