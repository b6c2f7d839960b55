// The separable rule on tensor cores. A warp takes 16 patches through all of its products without
// leaving its registers: the sums of one product are laid out as the operands of the next.
//
// Each row of the basis is symmetric or antisymmetric. So a patch is folded along both axes into
// four groups of 16 sums or differences, and each group gives 16 of the 64 coefficients by a 16×16
// product. Group 2·pu + pv has the coefficients whose row and column have the parities pu and pv.
//
// Whatever scales with the image is tf32 or bf16, which have float32's range. Only logarithms go
// in as fp16. The patch is centred and the result is a residual of at most 4σ a component, so
// rounding is relative to the local contrast and to σ, never to the pixel values.
#pragma once
#include "cells.h"
#include "fragments.h"

namespace patchpca {

constexpr int kGroups = 4, kGroupSize = 16;

// Where number j of this group of this channel is among the rule's 64·C components.
__device__ __forceinline__ unsigned component(unsigned channel, unsigned group, unsigned j) {
  return channel * kPatchPixels + group / 2 * 8 + group % 2 + j / 4 * 16 + j % 4 * 2;
}

// The weights that every channel uses.
struct BasisWeights {
  OperandPair analysis[kGroups][2][32], synthesis[kGroups][1][32], hidden[2 * kHiddenLayers][2][32];
  float hidden_bias[kHiddenLayers * kFeatures];

  __device__ void load(const SeparableRule& rule, int64_t image) {
    auto atom = [](const float* half, unsigned group, unsigned j, unsigned y, unsigned x) {
      const unsigned index = component(0, group, j);
      const float product = half[index / 8 * kCell + y] * half[index % 8 * kCell + x];
      return index ? product : 0.0f;
    };
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < kGroups * 2 * 32; i += blockDim.x) {
      OperandPair pair;  // in tf32, for two rows of a cell
      PATCHPCA_EACH(k, 4) {
        const unsigned j = k / 2 * 8 + i % 32 / 4, y = i / 32 % 2 * 2 + k % 2;
        pair.of[k / 2][k % 2] = round_to_tf32(atom(rule.analysis, i / 64, j, y, i % 4));
      }
      analysis[i / 64][i / 32 % 2][i % 32] = pair;
    }
    // The pixels are in the order that gives each lane one column of a cell.
    fill<true>(synthesis, [&](unsigned j, unsigned n) {
      return atom(rule.synthesis, j / kGroupSize, j % kGroupSize, n / 8 * 2 + n % 2, n % 8 / 2);
    });
    fill<false>(hidden, [&](unsigned f, unsigned h) { return rule.hidden[f * kFeatures + h]; });
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < kHiddenLayers * kFeatures; i += blockDim.x)
      hidden_bias[i] = rule.hidden_bias[image * rule.hidden_bias_stride + i];
  }
};

// The products' operands for one group of one channel.
struct GroupWeights {
  OperandPair pool[2][32], head[2][32];
  static constexpr int kPairs = 64;  // of each

  __device__ void load(const SeparableRule& rule, unsigned channels, unsigned n, unsigned pair) {
    const unsigned c = n / kGroups, group = n % kGroups, part = pair / 32, lane = pair % 32;
    pool[part][lane] = operand_pair<true>(lane, [&](unsigned j, unsigned f) {
      return rule.pool[component(c, group, j) * kFeatures + 16 * part + f];
    });
    head[part][lane] = operand_pair<false>(lane, [&](unsigned f, unsigned j) {
      return rule.head[(16 * part + f) * channels * kPatchPixels + component(c, group, j)];
    });
  }
};

// The weights of 16 channels would not fit in shared memory. A stack of warps reads them through
// the cache, from a work area that a small kernel fills first.
struct SeparableWork : SeparableArgs {
  GroupWeights* groups;
};

__global__ void pack_groups_kernel(const SeparableWork a) {
  require_tensor_cores();
  a.groups[blockIdx.x].load(a.rule, unsigned(a.in.channels), blockIdx.x, threadIdx.x);
}

struct GlobalWeights {
  const GroupWeights* groups;
  const float *profile, *head_biases;

  __device__ float inverse_profile(unsigned c, unsigned group, unsigned j) const {
    const float noise = (profile + component(c, 0, j))[component(0, group, 0)];
    return fast_reciprocal(fmaxf(noise, kSmallestNoise));
  }
  __device__ float head_bias(unsigned c, unsigned group, unsigned j) const {
    return (head_biases + component(c, 0, j))[component(0, group, 0)];
  }
};

template <int C>
struct SharedWeights {
  GroupWeights groups[C * kGroups];
  float inverse_profiles[C * kGroups][kGroupSize], head_biases[C * kGroups][kGroupSize];

  __device__ void load(const SeparableRule& rule, const GlobalWeights& global) {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < C * kGroups * GroupWeights::kPairs; i += blockDim.x) {
      const unsigned n = i / GroupWeights::kPairs, j = i % GroupWeights::kPairs;
      groups[n].load(rule, C, n, j);
      if (j < kGroupSize) {
        inverse_profiles[n][j] = global.inverse_profile(n / kGroups, n % kGroups, j);
        head_biases[n][j] = global.head_bias(n / kGroups, n % kGroups, j);
      }
    }
  }
  __device__ float inverse_profile(int c, int group, unsigned j) const {
    return inverse_profiles[c * kGroups + group][j];
  }
  __device__ float head_bias(int c, int group, unsigned j) const {
    return head_biases[c * kGroups + group][j];
  }
};

// Element i of a tile of sums belongs to patch i / 2, and to this one of the columns.
__device__ __forceinline__ unsigned column_of(int tile, int i) {
  return 8 * tile + 2 * (threadIdx.x % 4) + i % 2;
}

template <class Band>
__device__ __forceinline__ void analyse(float (&coefficients)[kGroups][2][4], const Band& band,
                                        int k, const BasisWeights& basis) {
  uint32_t folded[kGroups][2][4];  // the operands for rows 0 and 1, and for rows 2 and 3
  PATCHPCA_EACH(half, 2) {
    const Column corners[2][2] = {{band.pixels(k, half, 0, 0), band.pixels(k, half, 0, 1)},
                                  {band.pixels(k, half, 1, 0), band.pixels(k, half, 1, 1)}};
    float sums[kGroups][kCell];
    PATCHPCA_EACH(group, kGroups)
      PATCHPCA_EACH(y, kCell) {
        auto across = [&](int lower, int row) {
          const float left = corners[lower][0].rows[row], right = corners[lower][1].rows[row];
          return group % 2 ? left - right : left + right;
        };
        const float upper = across(0, y), lower = across(1, kCell - 1 - y);
        sums[group][y] = group / 2 ? upper - lower : upper + lower;
      }
    // Only the first group holds the patch's brightness. It also carries any NaN into the result,
    // so the others can be rounded by a plain addition.
    const float centre = from_lane(sums[0][kCell - 1], band.lane | 3);
    PATCHPCA_EACH(group, kGroups)
      PATCHPCA_EACH(y, kCell) {
        folded[group][y / 2][y % 2 * 2 + half] =
            group ? __float_as_uint(sums[group][y]) + 0x1000u : round_to_tf32(sums[0][y] - centre);
      }
  }
  PATCHPCA_EACH(group, kGroups)
    PATCHPCA_EACH(step, 2) {
      const OperandPair atoms = basis.analysis[group][step][band.lane];
      PATCHPCA_EACH(tile, 2)
        mma_tf32(coefficients[group][tile], folded[group][step], atoms.of[tile][0],
                 atoms.of[tile][1]);
    }
}

// From the pooled energies to the operands of the head. `finite` is 0 where σ is infinite.
__device__ __forceinline__ void run_hidden_layers(uint32_t (&operand)[2][4], float (&h)[4][4],
                                                  const float (&finite)[2],
                                                  const BasisWeights& basis) {
  PATCHPCA_EACH(tile, 4)
    PATCHPCA_EACH(i, 4) h[tile][i] = fast_log(kEnergyFloor + h[tile][i]);
  PATCHPCA_EACH(layer, kHiddenLayers) {
    float inner[4][4];
    PATCHPCA_EACH(tile, 4)
      PATCHPCA_EACH(i, 4)
        inner[tile][i] = basis.hidden_bias[layer * kFeatures + column_of(tile, i)];
    PATCHPCA_EACH(step, 2) {
      as_operand<false>(operand[step], h + 2 * step);
      PATCHPCA_EACH(pair, 2)
        multiply_pair<false>(inner + 2 * pair, operand[step],
                             basis.hidden[2 * layer + step][pair][threadIdx.x % 32]);
    }
    PATCHPCA_EACH(tile, 4)
      PATCHPCA_EACH(i, 4) h[tile][i] += fmaxf(inner[tile][i], 0.0f);
  }
  PATCHPCA_EACH(tile, 4)
    PATCHPCA_EACH(i, 4) h[tile][i] *= finite[i / 2];
  PATCHPCA_EACH(step, 2) as_operand<false>(operand[step], h + 2 * step);
}

// Undoes the folding. `carried` has what the row above left for this one, still folded across.
template <class Band>
__device__ __forceinline__ void unfold(Column (&left)[2], Column (&carried)[2][2],
                                       const float (&folded)[kGroups][2][4], const Band& band,
                                       int k) {
  PATCHPCA_EACH(half, 2) {
    Column upper[2], right;
    PATCHPCA_EACH(pv, 2) {
      const Column above = pv ? band.to_right(k, half) : carried[half][0];
      PATCHPCA_EACH(y, kCell) {
        const float even = folded[pv][y / 2][2 * half + y % 2];
        const float odd = folded[2 + pv][y / 2][2 * half + y % 2];
        upper[pv].rows[y] = even + odd + above.rows[y];
        carried[half][pv].rows[kCell - 1 - y] = even - odd;
      }
    }
    PATCHPCA_EACH(y, kCell) {
      left[half].rows[y] = upper[0].rows[y] + upper[1].rows[y];
      right.rows[y] = upper[0].rows[y] - upper[1].rows[y];
    }
    band.to_right(k, half) = right;
  }
}

template <int K, bool Stacked, class Weights>
__device__ __forceinline__ void shrink_tile(CellBand<K, Stacked>& band, const BasisWeights& basis,
                                            const Weights& weights) {
  auto operands = [&](int k, int group) -> const GroupWeights& {
    return (weights.groups + band.channel(k) * kGroups)[group];
  };
  Column carried[K][2][2] = {};
  band.march([&](Column(&removed)[K][2]) {
    // Half of what is carried waits in shared memory, to leave registers for the coefficients.
    PATCHPCA_EACH(k, K)
      PATCHPCA_EACH(half, 2) band.to_right(k, half) = carried[k][half][1];
    float inverse_sigma[2], finite[2];
    PATCHPCA_EACH(half, 2) {
      const float sigma = band.sigma(half);
      inverse_sigma[half] = fast_reciprocal(fmaxf(sigma, kSmallestNoise));
      finite[half] = sigma == INFINITY ? 0.0f : sigma == sigma ? 1.0f : sigma;
    }

    float coefficients[K][kGroups][2][4] = {}, features[4][4] = {};
    auto score = [&](int k, int group, int tile, int i, float scale) {
      return coefficients[k][group][tile][i] * (scale * inverse_sigma[i / 2]) *
             weights.inverse_profile(band.channel(k), group, column_of(tile, i));
    };
    PATCHPCA_EACH(k, K) {
      analyse(coefficients[k], band, k, basis);
      if (!band.is_real(k)) continue;
      PATCHPCA_EACH(group, kGroups) {
        float energies[2][4];
        PATCHPCA_EACH(tile, 2)
          PATCHPCA_EACH(i, 4) {
            const float z = score(k, group, tile, i, 1);
            energies[tile][i] = fminf(z * z, kEnergyLimit);
          }
        uint32_t operand[4];
        as_operand<true>(operand, energies);
        PATCHPCA_EACH(pair, 2)
          multiply_pair<true>(features + 2 * pair, operand,
                              operands(k, group).pool[pair][band.lane]);
      }
    }
    band.sum_over_channels(features);
    uint32_t hidden[2][4];
    run_hidden_layers(hidden, features, finite, basis);

    PATCHPCA_EACH(k, K) {
      if (!band.is_real(k)) continue;
      float folded[kGroups][2][4] = {};
      PATCHPCA_EACH(group, kGroups) {
        float values[2][4];
        PATCHPCA_EACH(tile, 2)
          PATCHPCA_EACH(i, 4)
            values[tile][i] =
                finite[i / 2] * weights.head_bias(band.channel(k), group, column_of(tile, i));
        PATCHPCA_EACH(step, 2)
          multiply_pair<false>(values, hidden[step], operands(k, group).head[step][band.lane]);
        PATCHPCA_EACH(tile, 2)
          PATCHPCA_EACH(i, 4) {
            static_assert(kOwnShare == 0.125f * 0.125f);
            const float t = values[tile][i], own = score(k, group, tile, i, 0.125f);
            values[tile][i] =
                coefficients[k][group][tile][i] * fast_reciprocal(own * own + (t * t + 1));
          }
        uint32_t noise[4];
        as_operand<true>(noise, values);
        multiply_pair<true>(folded[group], noise, basis.synthesis[group][0][band.lane]);
      }
      unfold(removed[k], carried[k], folded, band, k);
    }
  });
}

template <int K, bool Stacked>
constexpr int kWeightBytes = sizeof(BasisWeights) + (Stacked ? 0 : sizeof(SharedWeights<K>));

template <int K, bool Stacked>
__global__ void __launch_bounds__(32 * (Stacked ? kMostChannels / K : kShrinkWarps),
                                  Stacked ? 1 : 2)
    shrink_separable_kernel(const SeparableWork a, const CellPlan plan) {
  require_tensor_cores();
  auto& basis = *reinterpret_cast<BasisWeights*>(shared_memory());
  CellBand<K, Stacked> band(a, plan, shared_memory() + kWeightBytes<K, Stacked>);
  basis.load(a.rule, band.image());
  const GlobalWeights global{a.groups, a.rule.profile + band.image() * a.rule.profile_stride,
                             a.rule.head_bias};
  if constexpr (Stacked) {
    shrink_tile(band, basis, global);
  } else {
    auto& shared = *reinterpret_cast<SharedWeights<K>*>(shared_memory() + sizeof basis);
    shared.load(a.rule, global);
    shrink_tile(band, basis, shared);
  }
}

template <int K, bool Stacked, class Device>
void launch_separable(const SeparableWork& a, Device& device) {
  const CellPlan plan(a, Stacked ? ceil_div(int(a.in.channels), K) : 0, device.multiprocessors);
  device.launch(shrink_separable_kernel<K, Stacked>, a.in.batch * plan.down * plan.across,
                32 * plan.warps, kWeightBytes<K, Stacked> + CellBand<K, Stacked>::bytes(plan.warps),
                a, plan);
}

template <class Device>
void launch(const SeparableWork& a, Device& device) {
  if (a.in.channels == 1) return launch_separable<1, false>(a, device);
  if (a.in.channels == 3) return launch_separable<3, false>(a, device);
  device.launch(pack_groups_kernel, a.in.channels * kGroups, GroupWeights::kPairs, 0, a);
  launch_separable<2, true>(a, device);
}

}  // namespace patchpca
