// The stencil in float32 multiply-adds. A thread owns `Rows` pixels of one column in `Outputs`
// channels; for each tap column it loads one run of the tile and slides the taps down it.
#pragma once
#include "../args.h"

namespace patchpca {

constexpr int kStencilWidth = 64, kStencilBands = 2;
constexpr int kStencilThreads = kStencilWidth * kStencilBands;

struct alignas(16) TapGroup {
  float of[4];  // one tap for each of the thread's channels
};

// The taps go `Chunk` rows at a time, so that any side fits the registers and shared memory.
template <int Rows, int Chunk>
struct StencilTile {
  static constexpr int kHeight = kStencilBands * Rows, kInputRows = kHeight + Chunk - 1;
  static constexpr int kPitch = 2 * kStencilWidth;  // a constant, so that addresses are immediates
  static PATCHPCA_SHARED int bytes(int side) {
    return side * Chunk * sizeof(TapGroup) +
           kInputRows * (kPitch * sizeof(float) + sizeof(int64_t));
  }
};

template <int Outputs, int Rows, int Chunk>
__global__ void __launch_bounds__(kStencilThreads, 4) stencil_kernel(const StencilArgs a) {
  using Tile = StencilTile<Rows, Chunk>;
  const int side = int(a.side), channels = int(a.in.channels);
  constexpr int pitch = Tile::kPitch;
  auto* taps = reinterpret_cast<TapGroup*>(shared_memory());
  auto* row_offsets = reinterpret_cast<int64_t*>(taps + side * Chunk);
  auto* tile = reinterpret_cast<float*>(row_offsets + Tile::kInputRows);

  unsigned rest = blockIdx.x;
  auto take = [&](int count) {
    const int digit = rest % count;
    rest /= count;
    return digit;
  };
  const int first_channel = take(ceil_div(channels, Outputs)) * Outputs;
  const int left = take(ceil_div(int(a.out.width), kStencilWidth)) * kStencilWidth;
  const int top = take(ceil_div(int(a.out.height), Tile::kHeight)) * Tile::kHeight;
  const int64_t image = rest;
  const int thread = threadIdx.x, x = thread % kStencilWidth, band = thread / kStencilWidth;

  float sum[Outputs][Rows] = {};
  for (int first_tap = 0; first_tap < side; first_tap += Chunk) {
    if (thread < Tile::kInputRows) row_offsets[thread] = a.in.row_offset(top + first_tap + thread);
    for (int c = 0; c < channels; ++c) {
      __syncthreads();
      const float* plane = a.in.data + image * a.in.batch_stride + c * a.in.channel_stride;
      for (int col = x; col < kStencilWidth + side - 1; col += kStencilWidth) {
        const int64_t offset = a.in.col_offset(left + col);
#pragma unroll
        for (int pair = 0; pair < Tile::kInputRows; pair += kStencilBands) {
          const int64_t row = row_offsets[pair + band];
          // Always load, from the first pixel if need be: a branch would make the loads queue up.
          const bool shown = (row | offset) >= 0;
          const float pixel = __ldg(plane + (shown ? row + offset : 0));
          tile[(pair + band) * pitch + col] = shown ? pixel : 0.0f;
        }
      }
      for (int i = thread; i < side * Chunk; i += kStencilThreads) {
        const int dy = first_tap + i % Chunk, dx = i / Chunk;
        const float* tap = a.taps + image * a.taps_stride + (int64_t(c) * side + dy) * side + dx;
#pragma unroll
        for (int o = 0; o < Outputs; ++o) {
          const bool exists = dy < side && first_channel + o < channels;
          taps[i].of[o] = exists ? tap[int64_t(first_channel + o) * channels * side * side] : 0.0f;
        }
      }
      __syncthreads();

#pragma unroll 1
      for (int dx = 0; dx < side; ++dx) {
        const float* column = tile + band * Rows * pitch + x + dx;
        float run[Rows + Chunk - 1];
#pragma unroll
        for (int r = 0; r < Rows + Chunk - 1; ++r) run[r] = column[r * pitch];
#pragma unroll
        for (int dy = 0; dy < Chunk; ++dy) {
          const TapGroup tap = taps[dx * Chunk + dy];
#pragma unroll
          for (int o = 0; o < Outputs; ++o) {
#pragma unroll
            for (int r = 0; r < Rows; ++r) sum[o][r] += tap.of[o] * run[r + dy];
          }
        }
      }
    }
  }

#pragma unroll
  for (int o = 0; o < Outputs; ++o) {
    if (first_channel + o >= channels || left + x >= a.out.width) break;
    const float bias = a.bias[image * a.bias_stride + first_channel + o];
    const int y = top + band * Rows;
    float* out = a.out.data +
                 ((image * channels + first_channel + o) * a.out.height + y) * a.out.width + left +
                 x;
#pragma unroll
    for (int r = 0; r < Rows; ++r)
      if (y + r < a.out.height) out[r * a.out.width] = sum[o][r] + bias;
  }
}

template <int Outputs, int Rows>
int64_t stencil_blocks(const StencilArgs& a) {
  return a.in.batch * ceil_div<int64_t>(a.in.channels, Outputs) *
         ceil_div<int64_t>(a.out.width, kStencilWidth) *
         ceil_div<int64_t>(a.out.height, kStencilBands * Rows);
}

template <int Outputs, int Rows, int Chunk, int... Smaller, class Device>
void launch_stencil_chunks(const StencilArgs& a, Device& device) {
  auto cost = [&](int chunk) { return ceil_div(int(a.side), chunk) * (chunk + 1); };
  if constexpr (sizeof...(Smaller) > 0) {
    if (((cost(Smaller) < cost(Chunk)) || ...))
      return launch_stencil_chunks<Outputs, Rows, Smaller...>(a, device);
  }
  device.launch(stencil_kernel<Outputs, Rows, Chunk>, stencil_blocks<Outputs, Rows>(a),
                kStencilThreads, StencilTile<Rows, Chunk>::bytes(int(a.side)), a);
}

template <int Outputs, class Device>
void launch_stencil_rows(const StencilArgs& a, Device& device) {
  if (stencil_blocks<Outputs, 16>(a) >= 2 * device.multiprocessors)
    return launch_stencil_chunks<Outputs, 16, 15, 13, 9, 5>(a, device);
  launch_stencil_chunks<Outputs, 2, 15, 13, 9, 5>(a, device);
}

template <class Device>
void launch(const StencilArgs& a, Device& device) {
  if (a.in.channels == 1) return launch_stencil_rows<1>(a, device);
  if (a.in.channels % 4 == 0) return launch_stencil_rows<4>(a, device);
  launch_stencil_rows<3>(a, device);
}

}  // namespace patchpca
