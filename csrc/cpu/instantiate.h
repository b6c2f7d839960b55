// Defines PATCHPCA_KERNELS for vectors of PATCHPCA_LANES floats.
// The unnamed namespace keeps the linker from mixing up the instruction sets.
namespace patchpca {
namespace {

#include "vector.h"
#include "rows.h"
#include "fourier.h"
#include "stencil.h"
#include "shrink_fixed.h"
#include "enlarge.h"
#include "separable_rule.h"
#include "separable_line.h"
#include "separable.h"
#include "separable_tile.h"
#include "separable_gradients.h"
#include "pixels.h"
#include "block_statistics.h"
#include "block_features.h"
#include "network.h"
#include "tone.h"
#include "mask.h"
#include "cells.h"
#include "regions.h"
#include "totals.h"
#include "blend.h"

}  // namespace

extern const Kernels PATCHPCA_KERNELS = {stencil,          shrink_fixed,        shrink_separable,
                                         read_in,          write_out,           block_features,
                                         network,          restore_tone,        classify,
                                         constrain,        separable_gradients, blend,
                                         multiply_add_loop};

}  // namespace patchpca
