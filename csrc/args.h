// The operators' arguments, as the CPU and CUDA kernels take them.
// patchpca/ops/backends/native.py packs these structs: every field is 8 bytes, in this order.
#pragma once
#include <cstdint>

#ifdef __CUDACC__
#define PATCHPCA_SHARED __host__ __device__ __forceinline__
#else
#define PATCHPCA_SHARED inline __attribute__((always_inline))
#endif

namespace patchpca {

// The extended image: pixel (y, x) is data[rows[y], cols[x]], or zero if that is outside.
struct Source {
  const float *data;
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
  float *data;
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

// See patchpca/rules/adaptive.py for the rule and for these constants.
constexpr int kAdaptivePatch = 8;
constexpr int kPatchPixels = kAdaptivePatch * kAdaptivePatch;
constexpr int kFeatures = 32;
constexpr float kEnergyFloor = 0.5f;
constexpr float kOwnShare = 1.0f / 64;
constexpr float kSmallestNoise = 1e-18f;
constexpr float kEnergyLimit = 1e30f;

struct AdaptiveRule {
  const float *mix, *basis, *profile, *pool, *hidden, *hidden_bias, *head, *head_bias;
  int64_t profile_stride;
};

// See patchpca/rules/separable.py.
constexpr int kSeparableStride = 4;
constexpr int kHiddenLayers = 2;

template <class Rule>
struct ShrinkArgs {
  Source in;
  Target out;
  int64_t top, left;  // of the result in the extended image
  int64_t patch, stride;
  const float *sigma;  // one per patch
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

template <class Integer>
PATCHPCA_SHARED constexpr Integer ceil_div(Integer a, Integer b) {
  return (a + b - 1) / b;
}

}  // namespace patchpca
