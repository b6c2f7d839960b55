// The arguments of the kernels for the noise estimate, retouching and video, which only the CPU
// has. As in args.h, every field is 8 bytes. The tensors are contiguous, apart from `Pixels`.
#pragma once
#include "../args.h"

namespace patchpca {

// A torch.nn.Linear.
struct Layer {
  const float *weight, *bias;
  int64_t outputs, inputs;
};

// See patchpca/noise/blocks.py and estimator.py for these constants and for the results.
constexpr int kBlock = 16, kBands = 9, kRings = 4, kRanks = 5, kShapes = 5;
constexpr int kSpectral = kBands + kRings, kLocal = kRanks + 1;

struct BlockFeatureArgs {
  const void* blocks;  // (planes, count, channels, kBlock, kBlock)
  int64_t planes, count, channels;
  int64_t is_double;  // the type of `blocks`, `values` and `brightness`, or else they are float
  const float *colours, *whole, *cellwise, *bands, *rings;
  float *spectral, *local, *level, *shapes;
  void* values;
  float* features;
  void* brightness;
  float* levels;
};

// Two hidden layers, and an output layer that also sees the inputs.
struct NetworkArgs {
  const float* rows;  // (planes, count, first.inputs)
  int64_t planes, count;
  Layer first, second, last;
  // Unless null, the first `heads` outputs are scores, and `out` gets each head's mean of the other
  // outputs over each plane's usable rows, weighted by the softmax of its scores.
  const bool* usable;
  int64_t heads;
  float* out;
};

// See patchpca/retouch/tone.py.
struct ToneArgs {
  float* denoised;  // (batch, 3, height, width), changed in place
  const float* noisy;
  int64_t batch, height, width;
  const float* limits;  // (batch, 2), with NaN for an image that has none
  Layer first, second, last;
};

// See patchpca/retouch/regions.py. Images are float32, and all but `sigma` have contiguous rows.
enum PixelClass : uint8_t { kGround = 1, kRegion = 2 };

struct ClassifyArgs {
  uint8_t* classes;
  Pixels x, sigma;
};

// See patchpca/retouch/totals.py.
struct ConstrainArgs {
  Pixels result, x;
  const uint8_t* classes;
  const float* limits;
};

// See patchpca/stacks/blending.py.
struct BlendTerm {
  const float* image;
  Coarse flow, weight;
};

struct BlendArgs {
  float* out;
  int64_t outputs, channels, height, width;
  const BlendTerm* terms;
  int64_t count;
  const float* matrix;  // (count, outputs)
  float* energies;
};

// See patchpca/ops/steps/gradients.py. `out` gets the gradient in the image, and nothing is fused.
struct GradientArgs : SeparableArgs {
  Source grad;  // of the result, and zero around it
  // Each image's patches are cut into tiles, and all the tiles are dealt into shares.
  int64_t down, across, shares;
  int64_t sums_ties;  // a group's gradient in `pool` and `head` goes to its first coefficient
  float* of_sigma;    // for each patch
  // Zeros, with room for each tile if the field is per image, and otherwise for each share. The
  // first two, the next two or the last six may be null.
  float *of_mix, *of_unmix, *of_analysis, *of_synthesis, *of_profile, *of_pool, *of_hidden,
      *of_hidden_bias, *of_head, *of_head_bias;
};

}  // namespace patchpca
