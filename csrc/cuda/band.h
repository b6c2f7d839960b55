// The fixed rule's way through an image. A block marches one row of patches at a time down a tile,
// with the pixels under that row and their overlap sums in two rings in shared memory.
//
// Positions are counted in cells of stride × stride extended pixels; patch (i, j) starts at cell
// (i, j). A warp takes groups of 16 neighbouring patches, the rows of a tensor-core product.
#pragma once
#include "common.h"

namespace patchpca {

struct BandPlan {
  int warps, reach;                   // reach: cells that a patch covers beyond its first
  int width, pitch;                   // of a ring's rows, in pixels
  int first_row, first_col, end_row;  // the result's cells
  int tile_rows, down, across;
  int bytes;

  template <class Rule>
  BandPlan(const ShrinkArgs<Rule>& a, int rule_bytes, int multiprocessors,
           int warp_patches = kWarpPatches) {
    const int p = int(a.patch), s = int(a.stride);
    reach = (p - 1) / s;
    for (warps = kShrinkWarps;; warps /= 2) {
      width = (warps * warp_patches - 1) * s + p;
      pitch = ceil_div(width - 4, 16) * 16 + (s % 2 ? 4 : 5);  // spreads a fragment over the banks
      bytes = rule_bytes + 2 * int(a.in.channels) * p * pitch * int(sizeof(float));
      if (bytes <= kSharedLimit || warps == 1) break;
    }
    first_row = int(a.top / s);
    first_col = int(a.left / s);
    end_row = int(ceil_div<int64_t>(a.top + a.out.height, s));
    const int rows = end_row - first_row;
    across = ceil_div(int(ceil_div<int64_t>(a.left + a.out.width, s)) - first_col,
                      warps * warp_patches - reach);
    // Whole waves of tiles, each tall enough that its first `reach` rows cost little.
    const int64_t columns = a.in.batch * across, slots = 2 * multiprocessors;
    const int64_t waves = ceil_div(columns * rows, slots * 64 * (reach + 1));
    tile_rows = ceil_div(rows, int(std::clamp<int64_t>(slots * waves / columns, 1, rows)));
    down = ceil_div(rows, tile_rows);
  }
};

// `Stride` is 0 if it is known only at run time.
template <class Rule, int WarpPatches, int Stride>
class Band {
 public:
  const int lane_row = threadIdx.x % 32 / 4, lane_col = threadIdx.x % 4;  // g and t of a fragment
  float *pixels, *sums;  // [channel][extended row % p][pitch]

  __device__ Band(const ShrinkArgs<Rule>& a, const BandPlan& plan, char* memory)
      : a_(a), plan_(plan) {
    const int ring = channels() * p() * plan.pitch;
    pixels = reinterpret_cast<float*>(memory);
    sums = pixels + ring;
#pragma unroll 1
    for (int i = threadIdx.x; i < ring; i += blockDim.x) sums[i] = 0;
    image_ = blockIdx.x / (plan.across * plan.down);
    top_ = plan.first_row + blockIdx.x / plan.across % plan.down * plan.tile_rows;
    origin_ = plan.first_col + blockIdx.x % plan.across * (patches() - plan.reach) - plan.reach;
  }

  __device__ int p() const { return int(a_.patch); }
  __device__ int stride() const { return Stride ? Stride : int(a_.stride); }
  __device__ int channels() const { return int(a_.in.channels); }

  // Where row y of channel c starts in a ring, and where this lane's first patch starts in that
  // row. Its second is 8 patches on.
  __device__ int ring_row(int c, int y) const {
    return (c * p() + unsigned(row_ * stride() + y) % p()) * plan_.pitch;
  }
  __device__ int first_patch() const { return patch(0) * stride(); }
  __device__ int second_patch() const { return 8 * stride(); }

  __device__ bool exists(int half) const {
    const int col = origin_ + patch(half);
    return row_ < patch_rows_ && col >= 0 && col < patch_cols_;
  }
  __device__ float sigma(int half) const {
    return exists(half) ? fabsf(a_.sigma_at(image_, row_, origin_ + patch(half))) : 1.0f;
  }

  // Call after adding patch column x to `sums`. Columns less than a stride apart never meet, so
  // one barrier per stride gives every pixel its terms in the same order, without atomics.
  __device__ void finish_column(int x) const {
    if ((x + 1) % stride() == 0 || x + 1 == p()) __syncthreads();
  }

  // Runs `add_patches()` for each row of patches that reaches the tile.
  template <class AddPatches>
  __device__ void march(AddPatches add_patches) {
    const int first = max(top_ - plan_.reach, 0), end = min(top_ + plan_.tile_rows, plan_.end_row);
#pragma unroll 1
    for (row_ = first; row_ < end; ++row_) {
      read_rows(row_ == first ? 0 : p() - stride());
      __syncthreads();
      add_patches();
      write_rows();
    }
  }

 private:
  __device__ int patches() const { return plan_.warps * WarpPatches; }
  __device__ int patch(int half) const {
    return threadIdx.x / 32 * WarpPatches + 8 * half + lane_row;
  }

  __device__ float source(int c, int64_t row, int64_t col) const {
    return (row | col) < 0
               ? 0.0f
               : a_.in.data[image_ * a_.in.batch_stride + c * a_.in.channel_stride + row + col];
  }

  __device__ void read_rows(int from) const {
#pragma unroll 1
    for (int x = threadIdx.x; x < plan_.width; x += blockDim.x) {
      const int64_t col = a_.in.col_offset(origin_ * stride() + x);
#pragma unroll 1
      for (int y = row_ * stride() + from; y < row_ * stride() + p(); ++y) {
        const int64_t row = a_.in.row_offset(y);
        float* to = pixels + unsigned(y) % p() * plan_.pitch + x;
#pragma unroll 1
        for (int c = 0; c < channels(); ++c) to[c * p() * plan_.pitch] = source(c, row, col);
      }
    }
  }

  // How many of an axis's `count` patches reach this pixel of this cell.
  __device__ int covering(int cell, int phase, int count) const {
    const int back = plan_.reach - (plan_.reach * stride() + phase >= p());
    return min(cell, count - 1) - max(cell - back, 0) + 1;
  }

  // The rows of cell row `row_` have all their patches now.
  __device__ void write_rows() const {
    const int plane = p() * plan_.pitch;
    const int64_t out_plane = a_.out.height * a_.out.width;
#pragma unroll 1
    for (int x = threadIdx.x; x < plan_.width; x += blockDim.x) {
      const int cell = x / stride(), out_x = origin_ * stride() + x - int(a_.left);
      const bool owned = row_ >= top_ && cell >= plan_.reach && cell < patches() && out_x >= 0 &&
                         out_x < a_.out.width;
#pragma unroll 1
      for (int phase = 0; phase < stride(); ++phase) {
        const int y = row_ * stride() + phase, out_y = y - int(a_.top);
        float* from = sums + unsigned(y) % p() * plan_.pitch + x;
        if (owned && out_y >= 0 && out_y < a_.out.height) {
          float* out = a_.out.data + image_ * channels() * out_plane + out_y * a_.out.width + out_x;
          const float share =
              fast_reciprocal(float(covering(row_, phase, patch_rows_) *
                                    covering(origin_ + cell, x - cell * stride(), patch_cols_)));
#pragma unroll 1
          for (int c = 0; c < channels(); ++c) out[c * out_plane] = from[c * plane] * share;
        }
#pragma unroll 1
        for (int c = 0; c < channels(); ++c) from[c * plane] = 0;
      }
    }
  }

  const ShrinkArgs<Rule>& a_;
  const BandPlan& plan_;
  const int patch_rows_ = a_.patch_rows(), patch_cols_ = a_.patch_cols();
  int64_t image_;
  int top_, origin_, row_ = 0;  // the tile's first cell row, the band's first cell, the patch row
};

}  // namespace patchpca
