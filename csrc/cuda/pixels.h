// The passes on each side of the rule, on pixels of the caller's own type and layout.
#pragma once
#include "common.h"

namespace patchpca {

constexpr int kPixelThreads = 256;

template <class Integer>
struct WholePixel {
  Integer bits;
  __device__ float value() const { return bits; }
  static __device__ WholePixel of(float x) { return {Integer(x)}; }
  static constexpr bool kWhole = true;
};

struct HalfPixel {
  uint16_t bits;
  __device__ float value() const { return unpack_f16(bits, 0); }
  // An overshoot must not become infinite.
  static __device__ HalfPixel of(float x) {
    return {to_f16(fabsf(x) > 65504 ? copysignf(65504, x) : x)};
  }
  static constexpr bool kWhole = false;
};

struct BrainPixel {
  uint16_t bits;
  __device__ float value() const { return __uint_as_float(uint32_t(bits) << 16); }
  static __device__ BrainPixel of(float x) {
    const uint32_t all = __float_as_uint(x);
    return {uint16_t(x == x ? (all + 0x7fffu + (all >> 16 & 1)) >> 16 : 0x7fc0u)};
  }
  static constexpr bool kWhole = false;
};

struct FloatPixel {
  float bits;
  __device__ float value() const { return bits; }
  static __device__ FloatPixel of(float x) { return {x}; }
  static constexpr bool kWhole = false;
};

// Calls `run` with a pixel of this type.
template <class Run>
void with_pixel(PixelType type, Run run) {
  if (type == kUint8) return run(WholePixel<uint8_t>{});
  if (type == kUint16) return run(WholePixel<uint16_t>{});
  if (type == kInt16) return run(WholePixel<int16_t>{});
  if (type == kFloat16) return run(HalfPixel{});
  if (type == kBfloat16) return run(BrainPixel{});
  run(FloatPixel{});
}

template <class Pixel>
__device__ __forceinline__ float value_at(const Pixels& pixels, int64_t image, int c, int y,
                                          int x) {
  return static_cast<const Pixel*>(pixels.data)[pixels.offset(image, c, y, x)].value();
}

// An image cut into strips of a few rows, with a thread for each column of each strip.
struct Strips {
  int rows, width;  // the width is padded to a multiple of the rows
  int blocks;       // for each image

  Strips(const Pixels& pixels, int rows)
      : rows(rows),
        width(ceil_div(int(pixels.width), rows) * rows),
        blocks(
            int(ceil_div<int64_t>(ceil_div<int64_t>(pixels.height, rows) * width, kPixelThreads))) {
  }

  struct Place {
    int64_t image;
    int strip, x;  // the last threads of an image have a strip below it
  };
  __device__ Place place() const {
    const uint64_t index = uint64_t(blockIdx.x % blocks) * kPixelThreads + threadIdx.x;
    return {blockIdx.x / blocks, int(index / width), int(index % width)};
  }
};

constexpr int kStripRows = 4;  // at most

// Whether the square that starts at this pixel lies in the image and has one value.
template <class Pixel>
__device__ __forceinline__ bool is_flat(const Pixels& in, int64_t image, int c, int y, int x,
                                        float corner) {
  bool flat = y + kFlatSide <= in.height && x + kFlatSide <= in.width;
#pragma unroll 1
  for (int row = y; flat && row < y + kFlatSide; ++row)
    PATCHPCA_EACH(i, kFlatSide) flat &= value_at<Pixel>(in, image, c, row, x + i) == corner;
  return flat;
}

// The greatest prominence among some pixels of a column, as a finding.
template <class Pixel>
__device__ __forceinline__ uint32_t prominence(const Pixels& in, int64_t image, int c, int top,
                                               int rows, int x) {
  float near[kStripRows + 2][3], most = 0;
  PATCHPCA_EACH(i, kStripRows + 2)
    PATCHPCA_EACH(j, 3) {
      const float value = value_at<Pixel>(in, image, c, reflected(top + i - 1, int(in.height)),
                                          reflected(x + j - 1, int(in.width)));
      near[i][j] = Pixel::kWhole || fabsf(value) < kLargestValue ? value : 0;
    }
  PATCHPCA_EACH(i, kStripRows) {
    float highest = -kLargestValue, high = highest, lowest = kLargestValue, low = lowest;
    PATCHPCA_EACH(k, 9) {
      if (k == 4) continue;
      const float other = near[i + k / 3][k % 3];
      high = fmaxf(high, fminf(highest, other)), highest = fmaxf(highest, other);
      low = fminf(low, fmaxf(lowest, other)), lowest = fminf(lowest, other);
    }
    const float value = near[i + 1][1], beyond = fmaxf(value - high, low - value);
    if (i < rows)
      most = fmaxf(most, fmaxf(beyond - kSpreads * (high - low), fabsf(value) * kWildShare));
  }
  return prominence_finding(__float_as_uint(most));
}

// The bits of either, and the greater prominence.
__device__ __forceinline__ uint32_t joined(uint32_t a, uint32_t b) {
  return (a > b ? a : b) | ((a | b) & ((1 << kFindingBits) - 1));
}

// Reads one column of a strip. Under `Surveys` it adds what it sees there to `found`.
template <class Pixel, bool Surveys>
__device__ __forceinline__ void read_column(const ReadInArgs& a, int64_t image, int strip, int x,
                                            uint32_t& found) {
  static_assert(kStripRows == kFlatStep);
  const int scale = Surveys ? kStripRows : int(a.scale), height = int(a.in.height),
            width = int(a.in.width);
  const int down = max(height / scale, 1), across = max(width / scale, 1);
  const bool writes_block = a.means && x % scale == 0 && x / scale < across && strip < down;
  const int64_t block = int64_t(strip) * across + x / scale, blocks = int64_t(down) * across;
  const float count = float(min(scale, height) * min(scale, width));
  const int top = strip * scale, rows = x < width ? min(scale, height - top) : 0;
  float brightness = 0, first[kStripRows] = {};
#pragma unroll 1
  for (int c = 0; c < a.in.channels; ++c) {
    const int64_t plane = image * a.in.channels + c;
    float values[kStripRows], total = 0;
    PATCHPCA_EACH(i, kStripRows)
      values[i] = i < rows ? value_at<Pixel>(a.in, image, c, top + i, x) : 0;
    if constexpr (Surveys) {
      // Only a square whose first column starts level is worth reading.
      bool level = x % kFlatStep == 0 && !(found & kFlat);
      PATCHPCA_EACH(i, kStripRows) {
        const float value = values[i];
        if (c == 0) first[i] = value;
        if (!Pixel::kWhole && !(fabsf(value) < kLargestValue)) found |= kHole;
        if ((value != first[i]) & ((value == value) | (first[i] == first[i]))) found |= kColour;
        level &= value == values[0];
      }
      if (level && is_flat<Pixel>(a.in, image, c, top, x, values[0])) found |= kFlat;
      if (a.means) found = joined(found, prominence<Pixel>(a.in, image, c, top, rows, x));
    }
    PATCHPCA_EACH(i, kStripRows) {
      if (i >= rows) break;
      if (!Surveys && a.coarse.data) values[i] += a.coarse.at(plane, top + i, x);
      if (a.planar) a.planar[(plane * height + top + i) * width + x] = values[i];
      total += values[i];
    }
    total += from_lane(total, threadIdx.x % 32 ^ 1);
    if (scale == 4) total += from_lane(total, threadIdx.x % 32 ^ 2);
    if (writes_block) a.means[plane * blocks + block] = total / count;
    brightness += total / count;
  }
  if (a.levels && writes_block)
    a.levels[image * blocks + block] =
        sqrtf(a.variance_at(image, brightness / float(a.in.channels)));
}

// With findings a block takes a box, a few strips at a time. Otherwise the strips lie end to end,
// which leaves no thread idle on a narrow image.
template <class Pixel>
__global__ void __launch_bounds__(kPixelThreads, 3)
    read_in_kernel(const ReadInArgs a, const Strips strips, const int down, const int across) {
  uint32_t found = 0;
  if (!a.findings) {
    const auto [image, strip, x] = strips.place();
    return read_column<Pixel, false>(a, image, strip, x, found);
  }
  const int top = blockIdx.x / across % down * kSurveyBox,
            bottom = min(top + kSurveyBox, int(a.in.height));
  const int x = blockIdx.x % across * kSurveyBox + threadIdx.x % kSurveyBox;
#pragma unroll 1
  for (int strip = top / kStripRows + threadIdx.x / kSurveyBox; strip * kStripRows < bottom;
       strip += kPixelThreads / kSurveyBox)
    read_column<Pixel, true>(a, blockIdx.x / across / down, strip, x, found);

  PATCHPCA_EACH(i, 5)
    found = joined(found,
                   __float_as_uint(from_lane(__uint_as_float(found), threadIdx.x % 32 ^ 1 << i)));
  auto* of_warps = reinterpret_cast<uint32_t*>(shared_memory());
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = found;
  __syncthreads();
  if (threadIdx.x) return;
  PATCHPCA_EACH(warp, kPixelThreads / 32) found = joined(found, of_warps[warp]);
  a.findings[blockIdx.x] = int16_t(found);
}

template <class Pixel>
__device__ __forceinline__ float dithered(float result, float original, uint32_t phase) {
  const float level = float(phase / kPhasesPerLevel), whole = floorf(result);
  float spread = (level + 0.5f) / kDitherLevels - 0.5f;
  if (sizeof(Pixel) == 1) spread *= fmaxf(1 - fabsf(whole) / kDitherFade, 0.0f);
  const float most = sizeof(Pixel) == 1 ? kKeptChange : kKeptShare;
  const bool kept = fabsf(result - original) <= fminf(fabsf(original) * kKeptShare, most);
  return kept ? original : whole + float(result - whole > spread + 0.5f);
}

template <class Pixel>
__global__ void __launch_bounds__(kPixelThreads)
    write_out_kernel(const WriteOutArgs a, const Strips strips) {
  const auto [image, strip, x] = strips.place();
  const int top = strip * kStripRows, height = int(a.out.height);
  if (x >= a.out.width || top >= height) return;
  const uint32_t shift = Pixel::kWhole ? a.box_shift(image, top, x) : 0;
  const float lowest = float(a.lowest), highest = float(a.highest);
#pragma unroll 1
  for (int c = 0; c < a.out.channels; ++c) {
    float values[kStripRows];
    PATCHPCA_EACH(i, kStripRows) {
      const int y = min(top + i, height - 1);
      values[i] = value_at<FloatPixel>(a.result, image, c, y, x);
      if constexpr (Pixel::kWhole) {
        const float original = value_at<Pixel>(a.original, image, c, y, x);
        const float rounded = dithered<Pixel>(values[i], original, a.phase_at(image, y, x) + shift);
        values[i] = fminf(fmaxf(rounded, lowest), highest);
      }
    }
    PATCHPCA_EACH(i, kStripRows) {
      if (top + i < height)
        static_cast<Pixel*>(a.out.data)[a.out.offset(image, c, top + i, x)] = Pixel::of(values[i]);
    }
  }
}

template <class Device>
void launch(const ReadInArgs& a, Device& device) {
  const Strips strips(a.in, int(a.scale));
  const int down = ceil_div(int(a.in.height), kSurveyBox);
  const int across = ceil_div(int(a.in.width), kSurveyBox);
  const int64_t blocks = a.in.batch * (a.findings ? int64_t(down) * across : strips.blocks);
  with_pixel(a.in.type, [&](auto pixel) {
    device.launch(read_in_kernel<decltype(pixel)>, blocks, kPixelThreads,
                  int(kPixelThreads / 32 * sizeof(uint32_t)), a, strips, down, across);
  });
}

template <class Device>
void launch(const WriteOutArgs& a, Device& device) {
  const Strips strips(a.out, kStripRows);
  with_pixel(a.out.type, [&](auto pixel) {
    device.launch(write_out_kernel<decltype(pixel)>, a.out.batch * strips.blocks, kPixelThreads, 0,
                  a, strips);
  });
}

}  // namespace patchpca
