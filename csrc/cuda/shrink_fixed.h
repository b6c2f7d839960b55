// The paper's gain with a dense basis of any size, to float32 accuracy on tensor cores: each
// operand is split into two tf32 halves, and three products replace one.
//
// A first small kernel splits the basis and lays it out in the order that the second reads it.
// That one takes the components a chunk at a time, and keeps a chunk's coefficients in registers
// from analysis to synthesis. The mean is put back as the very last component, whose coefficient
// is always 1.
#pragma once
#include <cfloat>

#include "band.h"

namespace patchpca {

// One lane's share of an 8×8 tile of the basis: a single 16-byte load.
struct alignas(16) BasisFragment {
  uint32_t high[2], low[2];
};

struct SplitRule : FixedRule {
  BasisFragment* fragments;  // [chunk][step][tile][lane], in room that backends/cuda.py provides
};

// A chunk is this many tiles of 8 components. The larger size fills the registers.
constexpr int kLargeChunk = 10, kSmallChunk = 4;

// Each step takes 8 of a patch's numbers. Analysis goes through them in order. Synthesis goes down
// one column of the patch at a time, so that no two lanes add to the same pixel.
struct Steps {
  int numbers;  // in a patch
  int analysis, per_column, synthesis, tiles, chunks;

  Steps(const ShrinkArgs<SplitRule>& a, int chunk_tiles) : tiles(chunk_tiles) {
    const int column = int(a.in.channels * a.patch);
    numbers = column * int(a.patch);
    analysis = ceil_div(numbers, 8);
    per_column = ceil_div(column, 8);
    synthesis = per_column * int(a.patch);
    chunks = ceil_div(int(a.rule.components) + 1, 8 * tiles);
  }
};

// A block is one step of one chunk, and a warp is one tile.
__global__ void split_basis_kernel(const SplitRule rule, const Steps steps, int p) {
  const int per_chunk = steps.analysis + steps.synthesis;
  const int step = blockIdx.x % per_chunk, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first = 8 * (blockIdx.x / per_chunk * steps.tiles + threadIdx.x / 32);
  BasisFragment fragment;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    int number = 8 * step + 2 * t + i, j = first + g;
    const int later = step - steps.analysis;
    if (later >= 0) {
      number = (later % steps.per_column * 8 + g) * p + later / steps.per_column;
      j = first + 2 * t + i;
    }
    float value = 0;
    if (number < steps.numbers) {
      if (j < rule.components) value = rule.basis[number * rule.components + j];
      if (later >= 0 && j + 1 == 8 * steps.tiles * steps.chunks) value = rule.mean[number];
    }
    fragment.high[i] = round_to_tf32(value);
    fragment.low[i] = round_to_tf32(value - __uint_as_float(fragment.high[i]));
  }
  rule.fragments[blockIdx.x * blockDim.x + threadIdx.x] = fragment;
}

// Sums for 16 patches. Element i is of patch i / 2, and of number or component 2t + i % 2.
// Tensor cores round toward zero as they add, so the small terms are kept out of the large sum.
struct SplitSum {
  float large[4] = {}, small[4] = {};

  __device__ float operator[](int i) const { return large[i] + small[i]; }
};

// A left-hand operand, with its elements numbered like those of a sum. The tensor cores take the
// high half by cutting the number short, and the low half is what they leave.
struct SplitOperand {
  uint32_t high[4], low[4];

  __device__ void set(int i, float value) {
    const int slot = i % 2 * 2 + i / 2;
    high[slot] = __float_as_uint(value);
    low[slot] = __float_as_uint(value - __uint_as_float(high[slot] & kTf32Bits));
    compute_here(low[slot]);
  }

  __device__ void multiply_into(SplitSum& sum, const BasisFragment& b) const {
    mma_tf32(sum.small, low, b.high[0], b.high[1]);
    mma_tf32(sum.large, high, b.high[0], b.high[1]);
    mma_tf32(sum.small, high, b.low[0], b.low[1]);
  }
};

// λ/(λ+σ²) with no branch: 1 at σ = 0, and 0 for a patch that does not exist.
class Gain {
 public:
  Gain() = default;
  __device__ Gain(float sigma, bool exists)
      : variance_(sigma == 0 || !exists     ? INFINITY
                  : sigma * sigma < FLT_MIN ? FLT_MIN
                                            : sigma * sigma),
        least_(sigma == 0) {}

  __device__ float operator()(float eigenvalue) const {
    return eigenvalue * fast_reciprocal(eigenvalue + variance_) + least_;
  }

 private:
  float variance_, least_;
};

// Two neighbours in a table, which a lane reads with one load.
template <class Value>
struct alignas(2 * sizeof(Value)) Pair {
  Value of[2];
};

// Where one of a patch's numbers is in a ring, in bytes, and its mean.
struct Number {
  int place;
  float mean;
};

// The start of shared memory. The rings turn, so places are worked out for each row of patches.
struct Tables {
  Pair<Number>* numbers;  // in the order of analysis
  Pair<int>* places;      // in the order of synthesis
  Pair<float>* eigenvalues;
  char* end;

  static int bytes(const Steps& steps) {
    return 4 * (steps.analysis * sizeof(Pair<Number>) + steps.synthesis * sizeof(Pair<int>) +
                steps.chunks * steps.tiles * sizeof(Pair<float>));
  }

  __device__ explicit Tables(const Steps& steps)
      : numbers(reinterpret_cast<Pair<Number>*>(shared_memory())),
        places(reinterpret_cast<Pair<int>*>(numbers + 4 * steps.analysis)),
        eigenvalues(reinterpret_cast<Pair<float>*>(places + 4 * steps.synthesis)),
        end(reinterpret_cast<char*>(eigenvalues + 4 * steps.chunks * steps.tiles)) {}
};

template <class Value>
__device__ __forceinline__ Value& entry(Pair<Value>* table, unsigned i) {
  return table[i / 2].of[i % 2];
}

// A warp takes `Groups` × 16 patches, which share each load of the basis.
template <int Groups, int Tiles, int Stride>
__global__ void __launch_bounds__(32 * kShrinkWarps, 2)
    shrink_fixed_kernel(const ShrinkArgs<SplitRule> a, const BandPlan plan, const Steps steps) {
  require_tensor_cores();
  const Tables tables(steps);
  Band<SplitRule, Groups * kWarpPatches, Stride> band(a, plan, tables.end);
  const int t = band.lane_col, p = band.p();
#pragma unroll 1
  for (int j = threadIdx.x; j < 8 * Tiles * steps.chunks; j += blockDim.x)
    entry(tables.eigenvalues, j) = j < a.rule.components ? a.rule.eigenvalues[j] : 0.0f;

  // A lane has 2 × Groups patches. These are the byte offsets of its first one in shared memory.
  uint32_t pixels = reinterpret_cast<char*>(band.pixels + band.first_patch()) - shared_memory();
  uint32_t sums = reinterpret_cast<char*>(band.sums + band.first_patch()) - shared_memory();
  compute_here(pixels);
  compute_here(sums);
  // The rows that pad a column keep this negative place. They read the pixels and write nothing,
  // which takes fewer instructions than a branch around them.
#pragma unroll 1
  for (int i = threadIdx.x; i < 8 * steps.synthesis; i += blockDim.x)
    entry(tables.places, i) = int(pixels - sums);
  auto at = [&](uint32_t ring, int place, int patch) -> float& {
    return reinterpret_cast<float*>(shared_memory() + (ring + place))[patch * band.second_patch()];
  };

  band.march([&] {
#pragma unroll 1
    for (int i = threadIdx.x; i < 8 * steps.analysis; i += blockDim.x) {
      const unsigned n = min(i, steps.numbers - 1);  // the basis is zero past the end
      const unsigned row = n / p, x = n % p;
      const int place = sizeof(float) * (band.ring_row(row / p, row % p) + x);
      entry(tables.numbers, i) = {place, __ldg(a.rule.mean + n)};
      if (i < steps.numbers) entry(tables.places, 8 * steps.per_column * x + row) = place;
    }
    __syncthreads();
    Gain gain[2 * Groups];
    PATCHPCA_EACH(patch, 2 * Groups) gain[patch] = Gain(band.sigma(patch), band.exists(patch));
    const BasisFragment* basis = a.rule.fragments + threadIdx.x % 32;

#pragma unroll 1
    for (int chunk = 0; chunk < steps.chunks; ++chunk) {
      SplitSum coefficients[Tiles][Groups];
#pragma unroll 1
      for (int step = 0; step < steps.analysis; ++step, basis += 32 * Tiles) {
        const Pair<Number> numbers = tables.numbers[4 * step + t];
        SplitOperand centred[Groups];
        PATCHPCA_EACH(group, Groups)
          PATCHPCA_EACH(i, 4) {
            const Number number = numbers.of[i % 2];
            centred[group].set(i, at(pixels, number.place, 2 * group + i / 2) - number.mean);
          }
        PATCHPCA_EACH(tile, Tiles) {
          const BasisFragment fragment = basis[32 * tile];
          PATCHPCA_EACH(group, Groups)
            centred[group].multiply_into(coefficients[tile][group], fragment);
        }
      }

      SplitOperand shrunk[Tiles][Groups];
      PATCHPCA_EACH(tile, Tiles) {
        const Pair<float> eigenvalues = tables.eigenvalues[4 * (chunk * Tiles + tile) + t];
        PATCHPCA_EACH(group, Groups)
          PATCHPCA_EACH(i, 4) {
            const int patch = 2 * group + i / 2;
            const bool is_mean = chunk + 1 == steps.chunks && tile + 1 == Tiles && t == 3 && i % 2;
            const float value = coefficients[tile][group][i] * gain[patch](eigenvalues.of[i % 2]);
            shrunk[tile][group].set(i, is_mean ? band.exists(patch) : value);
          }
      }

      const Pair<int>* places = tables.places + t;
#pragma unroll 1
      for (int x = 0; x < p; ++x) {
#pragma unroll 1
        for (int step = 0; step < steps.per_column; ++step, basis += 32 * Tiles, places += 4) {
          SplitSum values[Groups];
          PATCHPCA_EACH(tile, Tiles) {
            const BasisFragment fragment = basis[32 * tile];
            PATCHPCA_EACH(group, Groups) shrunk[tile][group].multiply_into(values[group], fragment);
          }
          const Pair<int> place = *places;
          PATCHPCA_EACH(side, 2) {
            uint32_t total[2 * Groups];
            PATCHPCA_EACH(patch, 2 * Groups) {
              total[patch] = __float_as_uint(at(sums, place.of[side], patch) +
                                             values[patch / 2][patch % 2 * 2 + side]);
              compute_here(total[patch]);
            }
            if (place.of[side] >= 0)
              PATCHPCA_EACH(patch, 2 * Groups)
                at(sums, place.of[side], patch) = __uint_as_float(total[patch]);
          }
        }
        band.finish_column(x);
      }
    }
  });
}

template <int Tiles, class Device>
void launch_fixed(const ShrinkArgs<SplitRule>& a, Device& device) {
  const Steps steps(a, Tiles);
  device.launch(split_basis_kernel, steps.chunks * (steps.analysis + steps.synthesis), 32 * Tiles,
                0, a.rule, steps, int(a.patch));
  const int table_bytes = Tables::bytes(steps);
  // Two groups a warp, unless their rings would cost the block some of its warps.
  const BandPlan wide(a, table_bytes, device.multiprocessors, 2 * kWarpPatches);
  const bool fits = wide.warps == kShrinkWarps;
  const BandPlan plan = fits ? wide : BandPlan(a, table_bytes, device.multiprocessors);
  const auto kernel = !fits           ? shrink_fixed_kernel<1, Tiles, 0>
                      : a.stride == 1 ? shrink_fixed_kernel<2, Tiles, 1>
                                      : shrink_fixed_kernel<2, Tiles, 0>;
  device.launch(kernel, a.in.batch * plan.down * plan.across, 32 * plan.warps, plan.bytes, a, plan,
                steps);
}

template <class Device>
void launch(const ShrinkArgs<SplitRule>& a, Device& device) {
  // Reading and writing the rings costs a chunk about as much as 4 tiles.
  auto cost = [&](int tiles) { return Steps(a, tiles).chunks * (tiles + 4); };
  cost(kSmallChunk) < cost(kLargeChunk) ? launch_fixed<kSmallChunk>(a, device)
                                        : launch_fixed<kLargeChunk>(a, device);
}

}  // namespace patchpca
