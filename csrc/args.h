// The operators' arguments, as the CPU and CUDA kernels take them.
// patchpca/ops/backends/native.py packs these structs: every field is 8 bytes, in this order.
#pragma once
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define PATCHPCA_SHARED __host__ __device__ __forceinline__
#else
#define PATCHPCA_SHARED inline __attribute__((always_inline))
#endif

namespace patchpca {

// The extended image: pixel (y, x) is data[rows[y], cols[x]], or zero if that is outside.
struct Source {
  const float* data;
  int64_t batch, channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, col_stride;
  const int32_t *rows, *cols;
  int64_t row_count, col_count;

  // Offsets into `data`, negative for a pixel that reads as zero.
  PATCHPCA_SHARED int64_t row_offset(int64_t y) const {
    return y >= 0 && y < row_count && rows[y] >= 0 && rows[y] < height ? rows[y] * row_stride : -1;
  }
  PATCHPCA_SHARED int64_t col_offset(int64_t x) const {
    return x >= 0 && x < col_count && cols[x] >= 0 && cols[x] < width ? cols[x] * col_stride : -1;
  }
};

// A contiguous (batch, channels, height, width) result.
struct Target {
  float* data;
  int64_t height, width;
};

struct StencilArgs {
  Source in;
  Target out;
  const float *taps, *bias;          // (C, C, side, side) and (C) for each image
  int64_t taps_stride, bias_stride;  // between images; 0 if they share
  int64_t side;
};

struct FixedRule {
  const float *mean, *eigenvalues, *basis;  // (d), (m), (d, m)
  int64_t components;
};

// See patchpca/rules/separable.py for the rule and for these constants.
constexpr int kAdaptivePatch = 8;
constexpr int kPatchPixels = kAdaptivePatch * kAdaptivePatch;
constexpr int kFeatures = 32;
constexpr float kEnergyFloor = 0.5f;
constexpr float kOwnShare = 1.0f / 64;
constexpr float kSmallestNoise = 1e-18f;
constexpr float kEnergyLimit = 1e30f;
constexpr int kSeparableStride = 4;
constexpr int kHiddenLayers = 2;

struct SeparableRule {
  const float *mix, *unmix, *analysis, *synthesis, *profile, *pool, *hidden, *hidden_bias, *head,
      *head_bias;
  int64_t mix_stride, unmix_stride, profile_stride, hidden_bias_stride;  // between images
};

template <class Rule>
struct ShrinkArgs {
  Source in;
  Target out;
  int64_t top, left;  // of the result in the extended image
  int64_t patch, stride;
  const float* sigma;  // one per patch
  int64_t sigma_batch_stride, sigma_row_stride, sigma_col_stride;
  Rule rule;

  PATCHPCA_SHARED int patch_rows() const { return int((in.row_count - patch) / stride) + 1; }
  PATCHPCA_SHARED int patch_cols() const { return int((in.col_count - patch) / stride) + 1; }
  // The first patch that reaches extended pixel `at`, along either axis.
  PATCHPCA_SHARED int first_patch(int at) const {
    return at < patch ? 0 : (at - int(patch)) / int(stride) + 1;
  }
  PATCHPCA_SHARED float sigma_at(int64_t image, int row, int col) const {
    return sigma[image * sigma_batch_stride + row * sigma_row_stride + col * sigma_col_stride];
  }
};

// The rest is the fused pass. patchpca/ops/backends/torch_eager/fused.py says what each part does.

// The change that a pass on block means made. It is enlarged and added as an image is read.
struct Coarse {
  const float* data;  // contiguous (batch, channels, height, width), or null
  int64_t height, width, scale;

  // Bilinear between the centres of the blocks, and level beyond the outer ones.
  PATCHPCA_SHARED float at(int64_t plane, int y, int x) const {
    const Between down = between(y, int(height)), across = between(x, int(width));
    const float* upper = data + (plane * height + down.first) * width;
    const float* lower = data + (plane * height + down.second) * width;
    return across.blend(down.blend(upper[across.first], lower[across.first]),
                        down.blend(upper[across.second], lower[across.second]));
  }

  struct Between {
    int first, second;
    float share;  // of the second
    PATCHPCA_SHARED float blend(float a, float b) const { return a + share * (b - a); }
  };
  PATCHPCA_SHARED Between between(int pixel, int blocks) const {
    const int shifted = pixel + int(scale) / 2, shift = scale == 4 ? 2 : 1;
    const int next = shifted >> shift, last = blocks - 1;
    return {next == 0 ? 0 : (next - 1 < last ? next - 1 : last), next < last ? next : last,
            (float(shifted & int(scale - 1)) + 0.5f) * (scale == 4 ? 0.25f : 0.5f)};
  }
};

// A map whose RMS under a patch multiplies that patch's σ. An entry covers 2^shift pixels a side.
struct Levels {
  const float* data;  // (batch, height, width) with contiguous images, or null
  int64_t batch_stride, height, width, shift;

  PATCHPCA_SHARED int64_t row(int y) const { return y >> shift < height ? y >> shift : height - 1; }
  PATCHPCA_SHARED int64_t col(int x) const { return x >> shift < width ? x >> shift : width - 1; }
};

// With r = in + coarse − removed, the result is r + feedback · (noisy − r), or else −removed.
// Where `coarse` or `levels` is given, `in` is contiguous and all its indices lie inside it.
struct SeparableArgs : ShrinkArgs<SeparableRule> {
  Coarse coarse;
  Levels levels;
  const float *noisy, *feedback;  // shaped like `out`, and one number; or both null
  int64_t change_only;
};

enum PixelType : int64_t { kUint8, kUint16, kInt16, kFloat16, kBfloat16, kFloat32 };

// An image in the caller's own type and layout. Strides count pixels, not bytes.
struct Pixels {
  void* data;
  PixelType type;
  int64_t batch, channels, height, width;
  int64_t batch_stride, channel_stride, row_stride, col_stride;

  PATCHPCA_SHARED int64_t offset(int64_t image, int64_t channel, int64_t y, int64_t x) const {
    return image * batch_stride + channel * channel_stride + y * row_stride + x * col_stride;
  }
};

constexpr int kSurveyBox = 64;
constexpr int kFlatSide = 6, kFlatStep = 4;
constexpr float kLargestValue = 1e30f;
enum Finding : uint8_t { kHole = 1, kColour = 2, kFlat = 4 };
constexpr float kSpreads = 8, kWildShare = 1.0f / 4194304;  // see `prominence`
constexpr int kFindingBits = 3, kDroppedBits = 19;

// For an index at most one beyond an end. Any other stays in range.
PATCHPCA_SHARED int reflected(int index, int size) {
  index = index < 0 ? 1 : index;
  return index < size ? index : size > 1 ? size - 2 : 0;
}

// What a box's findings hold above their bits: the leading bits of a float, rounded up.
PATCHPCA_SHARED uint32_t prominence_finding(uint32_t float_bits) {
  return (float_bits + (1 << kDroppedBits) - 1) >> kDroppedBits << kFindingBits;
}

// The outputs are contiguous. The blocks are whole, but no larger than the image: there are
// max(height / scale, 1) × max(width / scale, 1) of them.
struct ReadInArgs {
  Pixels in;
  Coarse coarse;
  int64_t scale;        // 2 or 4
  float* means;         // of the blocks of in + coarse; if null, there is no output but `findings`
  float* planar;        // in + coarse, or null
  float* levels;        // one for each block, or null
  int16_t* findings;    // one for each box, or null. They need a scale of 4, and no `coarse`.
  const float* curves;  // (2, knots) for each image: brightness, ascending, and then variance
  int64_t curve_stride, knots;

  // `brightness` is the mean of a block's channels.
  PATCHPCA_SHARED float variance_at(int64_t image, float brightness) const {
    const float* curve = curves + image * curve_stride;
    const float* variance = curve + knots;
    int k = 0;
    while (k < knots && curve[k] <= brightness) ++k;
    if (k == 0 || k == knots) return variance[k ? k - 1 : 0];
    const float share = (brightness - curve[k - 1]) / (curve[k] - curve[k - 1]);
    return variance[k - 1] + share * (variance[k] - variance[k - 1]);
  }
};

// Every product in the rounding is exact, so fused multiply-adds cannot change a bit of it.
constexpr int kDitherLevels = 1024, kDitherBox = 16, kDitherTurns = 64;
constexpr uint32_t kPhasesPerLevel = (uint64_t(1) << 32) / kDitherLevels;
constexpr float kDitherFade = 128;  // 8-bit pixels are dithered less and less, up to this value
constexpr float kKeptShare = 1.0f / 64, kKeptChange = 1.0f / 8;

// `out`, `original` and `result` have one shape. The first two have one type, and `result` is
// float32. The other fields concern integers only.
struct WriteOutArgs {
  Pixels out, original, result;
  int64_t lowest, highest;
  int64_t phase, image_step, row_step, col_step;  // of the dither, in units of 2^-32
  int64_t standalone;

  PATCHPCA_SHARED uint32_t phase_at(int64_t image, int y, int x) const {
    return uint32_t(phase) + uint32_t(image) * uint32_t(image_step) +
           uint32_t(y) * uint32_t(row_step) + uint32_t(x) * uint32_t(col_step);
  }

  // What the box that holds this pixel adds to its phase.
  PATCHPCA_SHARED uint32_t box_shift(int64_t image, int y, int x) const {
    if (!standalone) return 0;
    const float* first = static_cast<const float*>(result.data) +
                         result.offset(image, 0, y & -kDitherBox, x & -kDitherBox);
    float total = 0;
    for (int c = 0; c < result.channels; ++c) total += first[c * result.channel_stride];
    const float turns = total * kDitherTurns, part = turns - floorf(turns);
    return part >= 0 && part < 1 ? uint32_t(part * kDitherLevels) * kPhasesPerLevel : 0;
  }
};

template <class Integer>
PATCHPCA_SHARED constexpr Integer ceil_div(Integer a, Integer b) {
  return (a + b - 1) / b;
}

}  // namespace patchpca
