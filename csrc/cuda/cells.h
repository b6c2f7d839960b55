// The separable rule's way through an image. Its patches are 2×2 cells of 4×4 pixels, and a team
// of warps marches a row of cells at a time down a tile.
//
// A warp has 16 cells in K channels. Each lane owns two of their 64 columns, 32 apart, so that
// reads and writes are coalesced and lane 4g + t has column t of cells g and g + 8, which is where
// the tensor cores want them.
//
// The warps of a team lie side by side, and each has all of the channels. With more channels than
// a warp can hold they are `Stacked` instead: they have the same cells, and share the channels out.
//
// A block has one team, or two that share its weights. Each has a tile of the same image, and waits
// only for itself.
#pragma once
#include "common.h"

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
  int warps, cells;  // of a team. Its first and last cell only complete the others' patches.
  int first_row, end_row, tile_rows, down, across;
  int blocks;  // for each image

  CellPlan(const SeparableArgs& a, int stacked_warps, int teams, int multiprocessors) {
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
    const int multiple = across % teams ? teams : 1;  // so that every team has a tile
    const int64_t wanted = std::max<int64_t>(slots * waves / columns / multiple, 1) * multiple;
    tile_rows = int(ceil_div<int64_t>(rows, wanted));
    down = ceil_div(rows, tile_rows);
    blocks = ceil_div(down * across, teams);
  }
};

template <int K, bool Stacked>
class CellBand {
 public:
  // With three channels, two blocks' weights would not fit in the shared memory of most cards.
  static constexpr int kTeams = K == 3 ? 2 : 1;
  static constexpr int kWidth = (Stacked ? 1 : kShrinkWarps) * kWarpPatches * kCell;
  static constexpr int kPitch = kWidth + kCell;  // the last patch reaches past the last cell
  using Cells = Column[K][2];                    // a lane's two columns in each of its channels
  using Rows = Cells[2];                         // the upper cells and the lower ones

  // Shared memory for one channel's upper and lower cells. It holds their pixels first, and then
  // what each patch removes from its right half.
  using Plane = Column[2][kPitch];
  struct Common {
    static constexpr int kEntries = Stacked ? kMostChannels * kMostChannels : K * K;
    float mix[kEntries], unmix[kEntries];
    alignas(16) float squared_levels[kPitch];  // summed down the patch's 8 rows
  };
  PATCHPCA_SHARED static int team_bytes(int warps) {
    return sizeof(Common) + (Stacked ? warps : 1) * K * sizeof(Plane);
  }

  const unsigned lane = threadIdx.x % 32;

  __device__ CellBand(const SeparableArgs& a, const CellPlan& plan, char* memory)
      : a_(a),
        plan_(plan),
        team_(kTeams > 1 && warp_number() >= unsigned(plan.warps)),
        warp_(warp_number() - team_ * plan.warps),
        image_(blockIdx.x / plan.blocks),
        tile_(blockIdx.x % plan.blocks * kTeams + team_),
        origin_(int(a.left / kCell) - 1 + tile_ % plan.across * (plan.cells - 2)),
        common_(*reinterpret_cast<Common*>(memory + team_ * team_bytes(plan.warps))),
        planes_(reinterpret_cast<Plane*>(&common_ + 1)) {
#pragma unroll 1
    for (int i = 32 * warp_ + lane; i < channels() * channels(); i += 32 * plan.warps) {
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

  __device__ void wait_for_team() const {
    kTeams > 1 ? team_barrier(team_, 32 * plan_.warps) : __syncthreads();
  }

  // This lane's column of a patch's left cell, or the mirror image of that in its right cell.
  __device__ Column& column(int k, int half, bool lower, bool right) const {
    return planes_[place(k)][lower][right ? mirrored(half) : x(half)];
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
        return planes_[of_warp * K + i / 2][0][i % 2 * 32 + lane];
      };
      __syncwarp();
      PATCHPCA_EACH(i, 4)
        PATCHPCA_EACH(j, 4) part(warp_, i).rows[j] = parts[i][j], parts[i][j] = 0;
      wait_for_team();
#pragma unroll 1
      for (int other = 0; other < plan_.warps; ++other)
        PATCHPCA_EACH(i, 4)
          PATCHPCA_EACH(j, 4) parts[i][j] += part(other, i).rows[j];
    }
  }

  // Runs `remove(left, fetch_next)` for each row of patches that reaches the tile. It reads the
  // pixels from `column` and waits for the team. Then it puts what the patches remove in `left`,
  // and in `column` for their right cells. It calls `fetch_next` as soon as it has registers to
  // spare, so that the next pixels arrive while it computes.
  template <class Remove>
  __device__ void march(Remove remove) {
    const int top = plan_.first_row + tile_ / plan_.across * plan_.tile_rows;
    const int end = min(top + plan_.tile_rows, plan_.end_row);
    if (top >= end) return;
    Cells lower = {}, next = {}, unfinished = {};
    fetch(lower, top - 1);
    fetch(next, top);
    prepare(lower, top - 1);
#pragma unroll 1
    for (row_ = top - 1; row_ < end; ++row_) {
      // What depends on the columns alone would stay in registers, and there are too few.
      PATCHPCA_EACH(half, 2) compute_here(source_col_[half]);
      compute_here(origin_);
      prepare(next, row_ + 1);
      Rows pixels, removed = {};
      each_column([&](int k, int half) {
        pixels[0][k][half] = lower[k][half];
        pixels[1][k][half] = lower[k][half] = next[k][half];
        next[k][half] = {};
      });
      recolour(pixels, common_.mix);
      share(pixels);
      remove(removed, [&] {
        if (row_ + 1 < end) fetch(next, row_ + 2);
      });
      wait_for_team();
      PATCHPCA_EACH(is_lower, 2)
        each_column([&](int k, int half) {
          const Column from_left = column(k, half, is_lower, false);
          PATCHPCA_EACH(y, kCell) removed[is_lower][k][half].rows[y] += from_left.rows[y];
        });
      recolour(removed, common_.unmix);
      Cells result;
      const float kept = a_.change_only ? 0.0f : 1.0f;
      each_column([&](int k, int half) {
        PATCHPCA_EACH(y, kCell) {
          float& begun = unfinished[k][half].rows[y];
          result[k][half].rows[y] = begun - removed[0][k][half].rows[y];
          begun = kept * lower[k][half].rows[y] - removed[1][k][half].rows[y];
        }
      });
      if (row_ >= top) write(result);
    }
  }

 private:
  __device__ int place(int k) const { return Stacked ? warp_ * K + k : k; }
  __device__ int x(int half) const { return (Stacked ? 0 : warp_ * 64) + 32 * half + lane; }
  __device__ int mirrored(int half) const { return x(half) + 7 - 2 * (lane % 4); }

  template <class Visit>
  __device__ static void each_column(Visit visit) {
    PATCHPCA_EACH(k, K)
      PATCHPCA_EACH(half, 2) visit(k, half);
  }

  // Leaves the pixels that read as zero as they are.
  __device__ void fetch(Cells& to, int row) const {
    const Source& in = a_.in;
    const float* first = in.data + image() * in.batch_stride + channel(0) * in.channel_stride;
    PATCHPCA_EACH(y, kCell) {
      const uint32_t source_row = in.rows[row * kCell + y];
      PATCHPCA_EACH(half, 2) {
        const bool shown =
            (source_row < uint32_t(in.height)) & (source_col_[half] < uint32_t(in.width));
        const float* from = first + source_row * in.row_stride + source_col_[half] * in.col_stride;
        PATCHPCA_EACH(k, K) {
          from = opaque(k && is_real(k) ? from + in.channel_stride : from);
          if (shown) to[k][half].rows[y] = __ldg(from);
        }
      }
    }
  }

  __device__ void share(const Rows& rows) const {
    PATCHPCA_EACH(lower, 2)
      each_column([&](int k, int half) { column(k, half, lower, false) = rows[lower][k][half]; });
    wait_for_team();
  }

  // Multiplies the colours of each pixel by `matrix`.
  __device__ void recolour(Rows& rows, const float* matrix) const {
    if constexpr (Stacked) share(rows);
    Rows to = {};
#pragma unroll(Stacked ? 1 : K)
    for (int c = 0; c < channels(); ++c)
      PATCHPCA_EACH(lower, 2)
        each_column([&](int k, int half) {
          const Column from = Stacked ? planes_[c][lower][x(half)] : rows[lower][c][half];
          PATCHPCA_EACH(y, kCell)
            to[lower][k][half].rows[y] += matrix[channel(k) * channels() + c] * from.rows[y];
        });
    PATCHPCA_EACH(lower, 2)
      each_column([&](int k, int half) { rows[lower][k][half] = to[lower][k][half]; });
    if constexpr (Stacked) wait_for_team();
  }

  // Adds `Coarse::at`. Each row of blocks is blended across once for all four rows of the cells.
  // Offsets in a plane have 32 bits, since no card holds an image that needs more.
  __device__ void add_coarse(Cells& cells, const int32_t* source_rows) const {
    constexpr int kAtOnce = 3;  // all the rows of blocks that a cell meets at a scale of 4
    const Coarse& coarse = a_.coarse;
    const int height = int(coarse.height), width = int(coarse.width);
    Coarse::Between down[kCell];
    int first = height, last = 0;
    PATCHPCA_EACH(y, kCell) {
      down[y] = coarse.between(source_rows[y], height);
      if (down[y].first == down[y].second) down[y].share = 0;
      first = min(first, down[y].first);
      last = max(last, down[y].second);
    }
    const Coarse::Between across[2] = {coarse.between(source_col_[0], width),
                                       coarse.between(source_col_[1], width)};
    const float* planes[K];
    PATCHPCA_EACH(k, K)
      planes[k] = opaque(coarse.data + (image() * channels() + channel(k)) * height * width);
#pragma unroll 1
    do {
      PATCHPCA_EACH(i, kAtOnce) {
        const unsigned line = min(first + i, last) * unsigned(width);
        each_column([&](int k, int half) {
          const float change = across[half].blend(__ldg(planes[k] + (line + across[half].first)),
                                                  __ldg(planes[k] + (line + across[half].second)));
          PATCHPCA_EACH(y, kCell) {
            const float distance = fabsf(float(down[y].first - first) + down[y].share - i);
            cells[k][half].rows[y] += fmaxf(1 - distance, 0.0f) * change;
          }
        });
      }
    } while ((first += kAtOnce) <= last);
  }

  // Adds the coarse change to a row that has arrived, and sums its levels.
  __device__ void prepare(Cells& cells, int row) {
    const int32_t* source_rows = a_.in.rows + row * kCell;
    if (a_.coarse.data) add_coarse(cells, source_rows);

    const Levels& levels = a_.levels;
    if (!levels.data || (Stacked && warp_)) return;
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

  __device__ void write(Cells& result) const {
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
  const uint32_t team_, warp_, image_, tile_;
  int origin_;  // the first cell
  Common& common_;
  Plane* planes_;
  int row_ = 0;  // of patches, and of their upper cells
  uint32_t source_col_[2];
  float upper_levels_[2] = {};
};

}  // namespace patchpca
