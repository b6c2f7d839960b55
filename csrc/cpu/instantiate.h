// Defines PATCHPCA_KERNELS for vectors of PATCHPCA_LANES floats.
// The unnamed namespace keeps the linker from mixing up the instruction sets.
namespace patchpca {
namespace {

#include "vector.h"
#include "rows.h"
#include "stencil.h"
#include "rules.h"
#include "shrink.h"
#include "fitting.h"

}  // namespace

extern const Kernels PATCHPCA_KERNELS = {stencil, shrink<FixedStrip>, shrink<AdaptiveStrip>,
                                         fitting_pass, multiply_add_loop};

}  // namespace patchpca
