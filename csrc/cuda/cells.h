// The separable rule's way through an image. Its patches are 2×2 cells of 4×4 pixels, and a block
// marches a row of cells at a time down a tile.
//
// A warp has 16 cells in K channels. Each lane owns two of their 64 columns, 32 apart, so that
// reads and writes are coalesced and lane 4g + t has column t of cells g and g + 8, which is where
// the tensor cores want them.
//
// The warps of a block lie side by side, and each has all of the channels. With more channels than
// a warp can hold they are `Stacked` instead: they have the same cells, and share the channels out.
#pragma once
#include "band.h"

namespace patchpca {

constexpr int kCell = kSeparableStride;
constexpr int kMostChannels = 16;

struct alignas(16) Column {
  float rows[kCell];
};

// The shuffle tells the compiler that all lanes agree on it, which saves registers.
__device__ __forceinline__ unsigned warp_number() {
  return __float_as_uint(from_lane(__uint_as_float(threadIdx.x / 32), 0));
}

struct CellPlan {
  int warps, cells;  // of a block. Its first and last cell only complete the others' patches.
  int first_row, end_row, tile_rows, down, across;

  CellPlan(const SeparableArgs& a, int stacked_warps, int multiprocessors) {
    auto end_of = [](int64_t pixels) { return int(ceil_div<int64_t>(pixels, kCell)); };
    first_row = int(a.top / kCell);
    end_row = end_of(a.top + a.out.height);
    const int rows = end_row - first_row, cols = end_of(a.left + a.out.width) - int(a.left / kCell);
    warps =
        stacked_warps ? stacked_warps : std::min(ceil_div(cols + 2, kWarpPatches), kShrinkWarps);
    cells = (stacked_warps ? 1 : warps) * kWarpPatches;
    across = ceil_div(cols, cells - 2);
    // Whole waves of tiles, each tall enough that its first row and its weights cost little.
    const int64_t columns = a.in.batch * across, slots = 2 * multiprocessors;
    const int64_t waves = ceil_div(columns * rows, slots * 128);
    tile_rows = ceil_div(rows, int(std::clamp<int64_t>(slots * waves / columns, 1, rows)));
    down = ceil_div(rows, tile_rows);
  }
};

template <int K, bool Stacked>
class CellBand {
 public:
  static constexpr int kWidth = (Stacked ? 1 : kShrinkWarps) * kWarpPatches * kCell;
  static constexpr int kPitch = kWidth + kCell;  // the last patch reaches past the last cell
  using Cells = Column[K][2];                    // a lane's two columns in each of its channels

  // Shared memory for one channel. Rows of cells take turns in the two places.
  struct Plane {
    float fetched[2][kCell][kWidth];
    Column mixed[2][kPitch];
    Column passed[kPitch];  // from one lane or warp to another
  };
  struct Common {
    static constexpr int kEntries = Stacked ? kMostChannels * kMostChannels : K * K;
    float mix[kEntries], unmix[kEntries];
    alignas(16) float squared_levels[kPitch];  // summed down the patch's 8 rows
  };
  static int bytes(int warps) { return sizeof(Common) + (Stacked ? warps : 1) * K * sizeof(Plane); }

  const unsigned lane, warp;

  __device__ CellBand(const SeparableArgs& a, const CellPlan& plan, char* memory)
      : lane(threadIdx.x % 32),
        warp(Stacked ? warp_number() : threadIdx.x / 32),
        a_(a),
        plan_(plan),
        common_(*reinterpret_cast<Common*>(memory)),
        planes_(reinterpret_cast<Plane*>(memory + sizeof(Common))),
        image_(blockIdx.x / (plan.across * plan.down)),
        origin_(int(a.left / kCell) - 1 + blockIdx.x % plan.across * (plan.cells - 2)) {
#pragma unroll 1
    for (int i = threadIdx.x; i < channels() * channels(); i += blockDim.x) {
      common_.mix[i] = a.rule.mix[image() * a.rule.mix_stride + i];
      common_.unmix[i] = a.rule.unmix[image() * a.rule.unmix_stride + i];
    }
    PATCHPCA_EACH(half, 2)
      source_col_[half] = a.in.cols[min(origin_ * kCell + x(half), int(a.in.col_count) - 1)];
  }

  __device__ int64_t image() const { return image_; }
  __device__ int channels() const { return Stacked ? int(a_.in.channels) : K; }
  // The last warp of a stack may have a place to spare. It repeats the last channel there.
  __device__ bool is_real(int k) const { return place(k) < channels(); }
  __device__ int channel(int k) const { return min(place(k), channels() - 1); }

  // This lane's column of a patch's left cell, or the mirror image of that in its right cell.
  __device__ Column pixels(int k, int half, bool lower, bool right) const {
    return planes_[place(k)].mixed[(row_ + lower) & 1][right ? mirrored(half) : x(half)];
  }
  // Where this lane leaves what its patch removes from the right cell. Nothing reads it before
  // the end of the step, so until then it can hold anything.
  __device__ Column& to_right(int k, int half) const {
    return planes_[place(k)].passed[mirrored(half)];
  }

  __device__ float sigma(int half) const {
    const int col = min(origin_ + x(half) / kCell, int(a_.in.col_count) / kCell - 2);
    const float sigma = fabsf(a_.sigma_at(image_, row_, col));
    if (!a_.levels.data) return sigma;
    float total = common_.squared_levels[x(half)] + common_.squared_levels[mirrored(half)];
    total += from_lane(total, lane ^ 1);
    total += from_lane(total, lane ^ 2);
    return sigma * fast_sqrt(total * (1.0f / kPatchPixels));
  }

  // Makes `parts` the sum of those of all the warps in a stack. It spoils the upper pixels.
  __device__ void sum_over_channels(float (&parts)[4][4]) const {
    if constexpr (Stacked) {
      auto part = [&](int of_warp, int i) -> Column& {
        return planes_[of_warp * K + i / 2].mixed[row_ & 1][i % 2 * 32 + lane];
      };
      __syncwarp();
      PATCHPCA_EACH(i, 4)
        PATCHPCA_EACH(j, 4) part(warp, i).rows[j] = parts[i][j], parts[i][j] = 0;
      __syncthreads();
#pragma unroll 1
      for (int other = 0; other < plan_.warps; ++other)
        PATCHPCA_EACH(i, 4)
          PATCHPCA_EACH(j, 4) parts[i][j] += part(other, i).rows[j];
    }
  }

  // Runs `remove(cells)` for each row of patches that reaches the tile. It gives what is removed
  // from the upper cells: its own through the argument, and the next one's through `to_right`.
  template <class Remove>
  __device__ void march(Remove remove) {
    const int top = plan_.first_row + blockIdx.x / plan_.across % plan_.down * plan_.tile_rows;
    const int end = min(top + plan_.tile_rows, plan_.end_row);
    fetch(top - 1);
    __syncthreads();
#pragma unroll 1
    for (row_ = top - 2; row_ < end; ++row_) {
      // What depends on the columns alone would stay in registers, and there are too few.
      PATCHPCA_EACH(half, 2) compute_here(source_col_[half]);
      finish_copies();
      prepare(row_ + 1);
      Cells original, removed;
      if constexpr (Stacked) removed[K - 1][0] = removed[K - 1][1] = {};  // it may be a spare place
      PATCHPCA_EACH(k, K)
        PATCHPCA_EACH(half, 2) original[k][half] = fetched(place(k), half, row_);
      __syncthreads();
      if (row_ + 1 < end) fetch(row_ + 2);  // it arrives while this row is computed
      if (row_ >= top - 1) remove(removed);
      __syncthreads();
      if (row_ >= top) write(original, removed);
    }
  }

 private:
  __device__ int place(int k) const { return Stacked ? warp * K + k : k; }
  __device__ int x(int half) const { return (Stacked ? 0 : warp * 64) + 32 * half + lane; }
  __device__ int mirrored(int half) const { return x(half) + 7 - 2 * (lane % 4); }

  __device__ Column fetched(int plane, int half, int row) const {
    Column column;
    PATCHPCA_EACH(y, kCell) column.rows[y] = planes_[plane].fetched[row & 1][y][x(half)];
    return column;
  }

  __device__ void fetch(int row) const {
    const Source& in = a_.in;
    const float* first = in.data + image() * in.batch_stride + channel(0) * in.channel_stride;
    PATCHPCA_EACH(y, kCell) {
      const uint32_t source_row = in.rows[row * kCell + y];
      PATCHPCA_EACH(half, 2) {
        const bool shown =
            source_row < uint32_t(in.height) && source_col_[half] < uint32_t(in.width);
        const float* from =
            first + (shown ? source_row * in.row_stride + source_col_[half] * in.col_stride : 0);
        PATCHPCA_EACH(k, K) {
          from = opaque(k && is_real(k) ? from + in.channel_stride : from);
          start_copy(&planes_[place(k)].fetched[row & 1][y][x(half)], from, shown);
        }
      }
    }
  }

  // Multiplies the colours of each pixel by `matrix`. In a stack, `of_others` gives them.
  template <class OfOthers>
  __device__ void recolour(Cells& to, const float* matrix, const Cells& own,
                           OfOthers of_others) const {
    PATCHPCA_EACH(k, K)
      PATCHPCA_EACH(half, 2) to[k][half] = {};
    if constexpr (Stacked) __syncthreads();
#pragma unroll(Stacked ? 1 : K)
    for (int c = 0; c < channels(); ++c)
      PATCHPCA_EACH(half, 2) {
        const Column from = Stacked ? of_others(c, half) : own[c][half];
        PATCHPCA_EACH(k, K)
          PATCHPCA_EACH(y, kCell)
            to[k][half].rows[y] += matrix[channel(k) * channels() + c] * from.rows[y];
      }
  }

  // `Coarse::at`, with 32-bit offsets in each plane. No card holds an image that needs more.
  __device__ void add_coarse(int row, const int32_t* source_rows) const {
    const Coarse& coarse = a_.coarse;
    const unsigned width = unsigned(coarse.width);
    const float* planes[K];
    PATCHPCA_EACH(k, K)
      planes[k] = opaque(coarse.data + (image() * channels() + channel(k)) * coarse.height * width);
#pragma unroll(Stacked ? 1 : kCell)
    for (int y = 0; y < kCell; ++y) {
      const auto down = coarse.between(source_rows[y], int(coarse.height));
      const unsigned upper = down.first * width, lower = down.second * width;
      PATCHPCA_EACH(half, 2) {
        const auto across = coarse.between(source_col_[half], width);
        PATCHPCA_EACH(k, K) {
          auto column = [&](unsigned x) {
            return down.blend(__ldg(planes[k] + (upper + x)), __ldg(planes[k] + (lower + x)));
          };
          planes_[place(k)].fetched[row & 1][y][x(half)] +=
              across.blend(column(across.first), column(across.second));
        }
      }
    }
  }

  // Adds the coarse change to a row that has arrived, mixes its colours and sums its levels.
  __device__ void prepare(int row) {
    const int32_t* source_rows = a_.in.rows + row * kCell;
    if (a_.coarse.data) add_coarse(row, source_rows);
    Cells own, mixed;
    PATCHPCA_EACH(k, K)
      PATCHPCA_EACH(half, 2) own[k][half] = fetched(place(k), half, row);
    recolour(mixed, common_.mix, own, [&](int c, int half) { return fetched(c, half, row); });
    PATCHPCA_EACH(k, K)
      PATCHPCA_EACH(half, 2) planes_[place(k)].mixed[row & 1][x(half)] = mixed[k][half];

    const Levels& levels = a_.levels;
    if (!levels.data || (Stacked && warp)) return;
    auto entry = [&](int pixel, int64_t count) {
      return unsigned(min(pixel >> int(levels.shift), int(count) - 1));
    };
    float lower[2] = {};
    PATCHPCA_EACH(y, kCell) {
      const float* line = opaque(levels.data + image() * levels.batch_stride +
                                 entry(source_rows[y], levels.height) * levels.width);
      PATCHPCA_EACH(half, 2) {
        const float level = __ldg(line + entry(source_col_[half], levels.width));
        lower[half] += level * level;
      }
    }
    PATCHPCA_EACH(half, 2) {
      common_.squared_levels[x(half)] = upper_levels_[half] + lower[half];
      upper_levels_[half] = lower[half];
    }
  }

  __device__ void write(Cells& result, Cells& own) const {
    auto passed = [&](int plane, int half) -> Column& { return planes_[plane].passed[x(half)]; };
    PATCHPCA_EACH(k, K)
      PATCHPCA_EACH(half, 2) {
        const Column from_left = passed(place(k), half);
        PATCHPCA_EACH(y, kCell) own[k][half].rows[y] += from_left.rows[y];
        if constexpr (Stacked) passed(place(k), half) = own[k][half];
      }
    Cells removed;
    recolour(removed, common_.unmix, own, passed);

    const int64_t plane = a_.out.height * a_.out.width;
    const int first_x = origin_ * kCell + x(0) - int(a_.left), first_y = row_ * kCell - int(a_.top);
    const int64_t corner = image() * channels() * plane + first_y * a_.out.width + first_x;
    // Calls `visit` for each of this lane's pixels, with its place in an image shaped like `out`.
    auto each_pixel = [&](auto* data, auto visit) {
      PATCHPCA_EACH(k, K) {
        auto* line = data + corner + channel(k) * plane;
        PATCHPCA_EACH(y, kCell) {
          line = opaque(y ? line + a_.out.width : line);
          PATCHPCA_EACH(half, 2) {
            const bool owned = is_real(k) & (unsigned(first_y + y) < unsigned(a_.out.height)) &
                               (unsigned(first_x + 32 * half) < unsigned(a_.out.width)) &
                               (unsigned(x(half) / kCell - 1) < unsigned(plan_.cells - 2));
            visit(result[k][half].rows[y], line + 32 * half, owned);
          }
        }
      }
    };
    const float kept = a_.change_only ? 0.0f : 1.0f;
    PATCHPCA_EACH(k, K)
      PATCHPCA_EACH(half, 2)
        PATCHPCA_EACH(y, kCell)
          result[k][half].rows[y] = kept * result[k][half].rows[y] - removed[k][half].rows[y];
    if (a_.noisy) {
      const float feedback = *a_.feedback;
      each_pixel(a_.noisy, [&](float& r, const float* noisy, bool owned) {
        r += feedback * ((owned ? __ldg(noisy) : 0) - r);
      });
    }
    each_pixel(a_.out.data, [&](float r, float* out, bool owned) {
      if (owned) *out = r;
    });
  }

  const SeparableArgs& a_;
  const CellPlan& plan_;
  Common& common_;
  Plane* planes_;
  const uint32_t image_;
  const int origin_;  // the first cell
  int row_ = 0;       // of patches, and of their upper cells
  uint32_t source_col_[2];
  float upper_levels_[2] = {};
};

}  // namespace patchpca
