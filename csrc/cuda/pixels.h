// The passes on each side of the rule, on pixels of the caller's own type and layout.
#pragma once
#include "band.h"

namespace patchpca {

constexpr int kPixelThreads = 256;

template <class Integer, int Lowest, int Highest>
struct WholePixel {
  Integer bits;
  __device__ float value() const { return bits; }
  static __device__ WholePixel of(float x) { return {Integer(fminf(fmaxf(x, Lowest), Highest))}; }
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
  if (type == kUint8) return run(WholePixel<uint8_t, 0, 255>{});
  if (type == kUint16) return run(WholePixel<uint16_t, 0, 65535>{});
  if (type == kInt16) return run(WholePixel<int16_t, -32768, 32767>{});
  if (type == kFloat16) return run(HalfPixel{});
  if (type == kBfloat16) return run(BrainPixel{});
  run(FloatPixel{});
}

template <class Pixel>
__device__ __forceinline__ float value_at(const Pixels& pixels, int64_t image, int c, int y,
                                          int x) {
  return static_cast<const Pixel*>(pixels.data)[pixels.offset(image, c, y, x)].value();
}

// A block takes a box. Each thread looks at 16 pixels of a column, and at one square.
template <class Pixel>
__global__ void __launch_bounds__(kPixelThreads, 2)
    survey_kernel(const SurveyArgs a, const int down, const int across) {
  constexpr int kRows = kSurveyBox * kSurveyBox / kPixelThreads, kSquares = kSurveyBox / kEvenStep;
  static_assert(kSquares * kSquares == kPixelThreads);
  const int64_t image = blockIdx.x / across / down;
  const int top = blockIdx.x / across % down * kSurveyBox, left = blockIdx.x % across * kSurveyBox;
  const int height = int(a.in.height), width = int(a.in.width);
  auto at = [&](int c, int y, int x) { return value_at<Pixel>(a.in, image, c, y, x); };

  // Past the edge of the image, a thread repeats the box's last row or column.
  const int x = min(left + int(threadIdx.x % kSurveyBox), width - 1);
  const int y = top + threadIdx.x / kSurveyBox * kRows;
  const int square_y = top + threadIdx.x / kSquares * kEvenStep;
  const int square_x = left + threadIdx.x % kSquares * kEvenStep;
  uint32_t found = 0;
#pragma unroll 1
  for (int c = 0; c < a.in.channels; ++c) {
#pragma unroll 8
    for (int i = 0; i < kRows; ++i) {
      const int row = min(y + i, height - 1);
      const float value = at(c, row, x), first = at(0, row, x);
      if (!Pixel::kWhole && !(fabsf(value) < kLargestValue)) found |= kHole;
      if ((value != first) & ((value == value) | (first == first))) found |= kColour;
    }
    bool even = square_y + kEvenSide <= height && square_x + kEvenSide <= width;
    const float corner = even ? at(c, square_y, square_x) : 0;
#pragma unroll 1
    for (int row = square_y; even && row < square_y + kEvenSide; ++row)
      PATCHPCA_EACH(i, kEvenSide) even &= at(c, row, square_x + i) == corner;
    if (even) found |= kEven;
  }

  PATCHPCA_EACH(i, 5)
    found |= __float_as_uint(from_lane(__uint_as_float(found), threadIdx.x % 32 ^ 1 << i));
  auto* of_warps = reinterpret_cast<uint32_t*>(shared_memory());
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = found;
  __syncthreads();
  if (threadIdx.x) return;
  PATCHPCA_EACH(warp, kPixelThreads / 32) found |= of_warps[warp];
  a.findings[blockIdx.x] = uint8_t(found);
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

template <class Pixel>
__global__ void __launch_bounds__(kPixelThreads)
    read_in_kernel(const ReadInArgs a, const Strips strips) {
  const auto [image, strip, x] = strips.place();
  const int scale = strips.rows, height = int(a.in.height), width = int(a.in.width);
  const int down = max(height / scale, 1), across = max(width / scale, 1);
  const bool writes_block = x % scale == 0 && x / scale < across && strip < down;
  const int64_t block = int64_t(strip) * across + x / scale, blocks = int64_t(down) * across;
  const float count = float(min(scale, height) * min(scale, width));
  const int rows = x < width ? min(scale, height - strip * scale) : 0;
  float brightness = 0;
#pragma unroll 1
  for (int c = 0; c < a.in.channels; ++c) {
    const int64_t plane = image * a.in.channels + c;
    float values[kStripRows], total = 0;
    PATCHPCA_EACH(i, kStripRows)
      values[i] = i < rows ? value_at<Pixel>(a.in, image, c, strip * scale + i, x) : 0;
    PATCHPCA_EACH(i, kStripRows) {
      if (i >= rows) break;
      const int y = strip * scale + i;
      if (a.coarse.data) values[i] += a.coarse.at(plane, y, x);
      if (a.planar) a.planar[(plane * height + y) * width + x] = values[i];
      total += values[i];
    }
    total += from_lane(total, threadIdx.x % 32 ^ 1);
    if (scale == 4) total += from_lane(total, threadIdx.x % 32 ^ 2);
    if (writes_block) a.means[plane * blocks + block] = total / count;
    brightness += total / count;
  }
  if (a.levels && writes_block)
    a.levels[image * blocks + block] = sqrtf(a.variance_at(brightness / float(a.in.channels)));
}

template <class Pixel>
__device__ __forceinline__ float dithered(float result, float original, uint32_t phase) {
  const float level = float(phase / uint32_t((uint64_t(1) << 32) / kDitherLevels));
  const float whole = floorf(result);
  float spread = (level + 0.5f) / kDitherLevels - 0.5f;
  if (sizeof(Pixel) == 1) spread *= fmaxf(1 - fabsf(whole) / kDitherFade, 0.0f);
  const bool kept = fabsf(result - original) <= fminf(fabsf(original) * kKeptShare, kKeptChange);
  return kept ? original : whole + float(result - whole > spread + 0.5f);
}

template <class Pixel>
__global__ void __launch_bounds__(kPixelThreads)
    write_out_kernel(const WriteOutArgs a, const Strips strips) {
  const auto [image, strip, x] = strips.place();
  const int top = strip * kStripRows, height = int(a.out.height);
  if (x >= a.out.width || top >= height) return;
#pragma unroll 1
  for (int c = 0; c < a.out.channels; ++c) {
    float values[kStripRows];
    PATCHPCA_EACH(i, kStripRows) {
      const int y = min(top + i, height - 1);
      values[i] = value_at<FloatPixel>(a.result, image, c, y, x);
      if constexpr (Pixel::kWhole) {
        const float original = value_at<Pixel>(a.original, image, c, y, x);
        values[i] = dithered<Pixel>(values[i], original, a.phase_at(y, x));
      }
    }
    PATCHPCA_EACH(i, kStripRows) {
      if (top + i < height)
        static_cast<Pixel*>(a.out.data)[a.out.offset(image, c, top + i, x)] = Pixel::of(values[i]);
    }
  }
}

template <class Device>
void launch(const SurveyArgs& a, Device& device) {
  const int down = ceil_div(int(a.in.height), kSurveyBox);
  const int across = ceil_div(int(a.in.width), kSurveyBox);
  with_pixel(a.in.type, [&](auto pixel) {
    device.launch(survey_kernel<decltype(pixel)>, a.in.batch * down * across, kPixelThreads,
                  int(kPixelThreads / 32 * sizeof(uint32_t)), a, down, across);
  });
}

template <class Device>
void launch(const ReadInArgs& a, Device& device) {
  const Strips strips(a.in, int(a.scale));
  with_pixel(a.in.type, [&](auto pixel) {
    device.launch(read_in_kernel<decltype(pixel)>, a.in.batch * strips.blocks, kPixelThreads, 0, a,
                  strips);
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
