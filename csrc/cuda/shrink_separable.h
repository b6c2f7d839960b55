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
struct LayerWeights {
  OperandPair hidden[2 * kHiddenLayers][2][32];  // [inner step][pair of output tiles][lane]
  float hidden_bias[kHiddenLayers * kFeatures];

  __device__ void load(const SeparableRule& rule, int64_t image) {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < 2 * kHiddenLayers * 2 * 32; i += blockDim.x) {
      const unsigned step = i / 64, pair = i / 32 % 2;
      hidden[step][pair][i % 32] = operand_pair<false>(i % 32, [&](unsigned f, unsigned h) {
        return rule.hidden[(16 * step + f) * kFeatures + 16 * pair + h];
      });
      if (i < kHiddenLayers * kFeatures)
        hidden_bias[i] = rule.hidden_bias[image * rule.hidden_bias_stride + i];
    }
  }
};

// The products' operands for one group of one channel. The noise profile is part of both bases, so
// the coefficients in between are relative to it.
struct GroupWeights {
  OperandPair analysis[2][32], pool[2][32], head[2][32], synthesis[32];
  float head_bias[2][kGroupSize];  // zeros for an infinite σ, and then the rule's

  // Takes one warp.
  __device__ void load(const SeparableArgs& a, int64_t image, unsigned n) {
    const SeparableRule& rule = a.rule;
    const unsigned lane = threadIdx.x % 32, components = unsigned(a.in.channels) * kPatchPixels;
    auto index = [&](unsigned j) { return component(n / kGroups, n % kGroups, j); };
    auto noise = [&](unsigned j) {
      return fmaxf(rule.profile[image * rule.profile_stride + index(j)], kSmallestNoise);
    };
    auto atom = [&](const float* half, unsigned j, unsigned y, unsigned x) {
      const unsigned own = component(0, n % kGroups, j);
      const float product = half[own / 8 * kCell + y] * half[own % 8 * kCell + x];
      return own ? product : 0.0f;
    };
    PATCHPCA_EACH(part, 2) {
      OperandPair atoms;  // in tf32, for two rows of a cell
      PATCHPCA_EACH(k, 4) {
        const unsigned j = k / 2 * 8 + lane / 4, y = 2 * part + k % 2;
        atoms.of[k / 2][k % 2] =
            round_to_tf32(atom(rule.analysis, j, y, lane % 4) * fast_reciprocal(noise(j)));
      }
      analysis[part][lane] = atoms;
      pool[part][lane] = operand_pair<true>(lane, [&](unsigned j, unsigned f) {
        return rule.pool[index(j) * kFeatures + 16 * part + f];
      });
      head[part][lane] = operand_pair<false>(lane, [&](unsigned f, unsigned j) {
        return rule.head[(16 * part + f) * components + index(j)];
      });
    }
    // The pixels are in the order that gives each lane one column of a cell.
    synthesis[lane] = operand_pair<true>(lane, [&](unsigned j, unsigned pixel) {
      return atom(rule.synthesis, j, pixel / 8 * 2 + pixel % 2, pixel % 8 / 2) * noise(j);
    });
    const unsigned j = lane % kGroupSize;
    head_bias[lane / kGroupSize][j] = lane < kGroupSize ? 0.0f : rule.head_bias[index(j)];
  }
};

// The weights of 16 channels would not fit in shared memory. A stack of warps reads them through
// the cache, from a work area that a small kernel fills first.
struct SeparableWork : SeparableArgs {
  GroupWeights* groups;  // [profile][channel][group], in room that backends/cuda.py provides
};

__global__ void pack_groups_kernel(const SeparableWork a) {
  require_tensor_cores();
  const unsigned count = unsigned(a.in.channels) * kGroups;
  a.groups[blockIdx.x].load(a, blockIdx.x / count, blockIdx.x % count);
}

// Element i of a tile of sums belongs to patch i / 2, and to this one of the columns.
__device__ __forceinline__ unsigned column_of(int tile, int i) {
  return 8 * tile + 2 * (threadIdx.x % 4) + i % 2;
}

template <class Band>
__device__ __forceinline__ void analyse(float (&coefficients)[kGroups][2][4], const Band& band,
                                        int k, const GroupWeights* groups) {
  uint32_t folded[kGroups][2][4];  // the operands for rows 0 and 1, and for rows 2 and 3
  PATCHPCA_EACH(half, 2) {
    const Column corners[2][2] = {{band.column(k, half, 0, 0), band.column(k, half, 0, 1)},
                                  {band.column(k, half, 1, 0), band.column(k, half, 1, 1)}};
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
      const OperandPair atoms = groups[group].analysis[step][band.lane];
      PATCHPCA_EACH(tile, 2)
        mma_tf32(coefficients[group][tile], folded[group][step], atoms.of[tile][0],
                 atoms.of[tile][1]);
    }
}

// From the pooled energies to the operands of the head. `finite` is 0 where σ is infinite.
__device__ __forceinline__ void run_hidden_layers(uint32_t (&operand)[2][4], float (&h)[4][4],
                                                  const float (&finite)[2],
                                                  const LayerWeights& layers) {
  PATCHPCA_EACH(tile, 4)
    PATCHPCA_EACH(i, 4) h[tile][i] = fast_log(kEnergyFloor + h[tile][i]);
  PATCHPCA_EACH(layer, kHiddenLayers) {
    float inner[4][4];
    PATCHPCA_EACH(tile, 4)
      PATCHPCA_EACH(i, 4)
        inner[tile][i] = layers.hidden_bias[layer * kFeatures + column_of(tile, i)];
    PATCHPCA_EACH(step, 2) {
      as_operand<false>(operand[step], h + 2 * step);
      PATCHPCA_EACH(pair, 2)
        multiply_pair<false>(inner + 2 * pair, operand[step],
                             layers.hidden[2 * layer + step][pair][threadIdx.x % 32]);
    }
    PATCHPCA_EACH(tile, 4)
      PATCHPCA_EACH(i, 4) h[tile][i] += fmaxf(inner[tile][i], 0.0f);
  }
  PATCHPCA_EACH(tile, 4)
    PATCHPCA_EACH(i, 4) h[tile][i] *= finite[i / 2];
  PATCHPCA_EACH(step, 2) as_operand<false>(operand[step], h + 2 * step);
}

// Undoes the folding, for the patches' left cells and for their right ones.
template <class Band>
__device__ __forceinline__ void unfold(typename Band::Rows& left,
                                       const float (&folded)[kGroups][2][4], const Band& band,
                                       int k) {
  PATCHPCA_EACH(half, 2)
    PATCHPCA_EACH(lower, 2) {
      Column right;
      PATCHPCA_EACH(y, kCell) {
        auto down = [&](int pv) {
          const float even = folded[pv][y / 2][2 * half + y % 2];
          const float odd = folded[2 + pv][y / 2][2 * half + y % 2];
          return lower ? even - odd : even + odd;
        };
        const int row = lower ? kCell - 1 - y : y;
        left[lower][k][half].rows[row] = down(0) + down(1);
        right.rows[row] = down(0) - down(1);
      }
      band.column(k, half, lower, true) = right;
    }
}

template <int K, bool Stacked>
__device__ __forceinline__ void shrink_tile(CellBand<K, Stacked>& band, const LayerWeights& layers,
                                            const GroupWeights* all_groups) {
  auto groups = [&](int k) { return all_groups + band.channel(k) * kGroups; };
  band.march([&](auto& removed, auto fetch_next) {
    float inverse_sigma[2], finite[2];
    PATCHPCA_EACH(half, 2) {
      const float sigma = band.sigma(half);
      inverse_sigma[half] = fast_reciprocal(fmaxf(sigma, kSmallestNoise));
      finite[half] = sigma == INFINITY ? 0.0f : sigma == sigma ? 1.0f : sigma;
    }

    float coefficients[K][kGroups][2][4] = {}, features[4][4] = {};
    PATCHPCA_EACH(k, K) {
      analyse(coefficients[k], band, k, groups(k));
      if (!band.is_real(k)) continue;
      PATCHPCA_EACH(group, kGroups) {
        float energies[2][4];
        PATCHPCA_EACH(tile, 2)
          PATCHPCA_EACH(i, 4) {
            const float z = coefficients[k][group][tile][i] * inverse_sigma[i / 2];
            energies[tile][i] = fminf(z * z, kEnergyLimit);
          }
        uint32_t operand[4];
        as_operand<true>(operand, energies);
        PATCHPCA_EACH(pair, 2)
          multiply_pair<true>(features + 2 * pair, operand, groups(k)[group].pool[pair][band.lane]);
      }
    }
    band.sum_over_channels(features);
    uint32_t hidden[2][4];
    run_hidden_layers(hidden, features, finite, layers);
    band.wait_for_team();

    PATCHPCA_EACH(k, K) {
      if (band.is_real(k)) {
        float folded[kGroups][2][4] = {};
        PATCHPCA_EACH(group, kGroups) {
          const GroupWeights& weights = groups(k)[group];
          float values[2][4];
          PATCHPCA_EACH(tile, 2)
            PATCHPCA_EACH(i, 4)
              values[tile][i] = weights.head_bias[finite[i / 2] != 0][column_of(tile, i)];
          PATCHPCA_EACH(step, 2)
            multiply_pair<false>(values, hidden[step], weights.head[step][band.lane]);
          PATCHPCA_EACH(tile, 2)
            PATCHPCA_EACH(i, 4) {
              static_assert(kOwnShare == 0.125f * 0.125f);
              const float t = values[tile][i], coefficient = coefficients[k][group][tile][i];
              const float own = coefficient * (0.125f * inverse_sigma[i / 2]);
              values[tile][i] = coefficient * fast_reciprocal(own * own + (t * t + 1));
            }
          uint32_t noise[4];
          as_operand<true>(noise, values);
          multiply_pair<true>(folded[group], noise, weights.synthesis[band.lane]);
        }
        unfold(removed, folded, band, k);
      }
      if (k == 0) fetch_next();
    }
  });
}

template <int K, bool Stacked>
constexpr int kWeightBytes = sizeof(LayerWeights) +
                             (Stacked ? 0 : K * kGroups * sizeof(GroupWeights));

template <int K, bool Stacked>
__global__ void __launch_bounds__(32 * (Stacked ? kMostChannels / K
                                                : CellBand<K, Stacked>::kTeams * kShrinkWarps),
                                  1)
    shrink_separable_kernel(const SeparableWork a, const CellPlan plan) {
  require_tensor_cores();
  CellBand<K, Stacked> band(a, plan, shared_memory() + kWeightBytes<K, Stacked>);
  auto& layers = *reinterpret_cast<LayerWeights*>(shared_memory());
  layers.load(a.rule, band.image());
  auto* groups = reinterpret_cast<GroupWeights*>(&layers + 1);
  if constexpr (Stacked) {
    groups = a.groups + (a.rule.profile_stride ? band.image() : 0) * band.channels() * kGroups;
  } else {
#pragma unroll 1
    for (unsigned n = threadIdx.x / 32; n < K * kGroups; n += blockDim.x / 32)
      groups[n].load(a, band.image(), n);
  }
  __syncthreads();
  shrink_tile(band, layers, groups);
}

template <int K, bool Stacked, class Device>
void launch_separable(const SeparableWork& a, Device& device) {
  using Band = CellBand<K, Stacked>;
  const CellPlan plan(a, Stacked ? ceil_div(int(a.in.channels), K) : 0, Band::kTeams,
                      device.multiprocessors);
  device.launch(shrink_separable_kernel<K, Stacked>, a.in.batch * plan.blocks,
                32 * Band::kTeams * plan.warps,
                kWeightBytes<K, Stacked> + Band::kTeams * Band::team_bytes(plan.warps), a, plan);
}

template <class Device>
void launch(const SeparableWork& a, Device& device) {
  if (a.in.channels == 1) return launch_separable<1, false>(a, device);
  if (a.in.channels == 3) return launch_separable<3, false>(a, device);
  const int64_t profiles = a.rule.profile_stride ? a.in.batch : 1;
  device.launch(pack_groups_kernel, profiles * a.in.channels * kGroups, 32, 0, a);
  launch_separable<2, true>(a, device);
}

}  // namespace patchpca
