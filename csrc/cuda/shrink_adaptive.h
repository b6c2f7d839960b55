// The adaptive rule on tensor cores. A warp takes 16 patches through all five products without
// leaving its registers: the sums of one product are laid out as the operands of the next.
//
// Whatever scales with the image is tf32 or bf16, which have float32's range. Only logarithms go
// in as fp16. The patch is centred and the result is a residual of at most 4σ a component, so
// rounding is relative to the local contrast and to σ, never to the pixel values.
#pragma once
#include "fragments.h"

namespace patchpca {

template <int C>
struct AdaptiveWeights {
  static constexpr int m = C * kPatchPixels;
  // [inner step][pair of output tiles][lane]
  OperandPair analysis[4][4][32], synthesis[4][4][32], pool[m / 16][2][32], hidden[2][2][32],
      head[2][m / 16][32];
  float inverse_profile[m], head_bias[m], hidden_bias[kFeatures];

  __device__ void load(const AdaptiveRule& rule, int64_t image) {
    // Pixels go column by column. fp16 holds the basis as exactly as tf32 does, in half the room.
    auto basis = [&](int pixel, int j) {
      return rule.basis[(pixel % 8 * 8 + pixel / 8) * kPatchPixels + j];
    };
    fill<false>(analysis, basis);
    fill<true>(synthesis, [&](int j, int pixel) { return basis(pixel, j); });
    fill<true>(pool, [&](int j, int f) { return rule.pool[j * kFeatures + f]; });
    fill<false>(hidden, [&](int f, int h) { return rule.hidden[f * kFeatures + h]; });
    fill<false>(head, [&](int h, int j) { return rule.head[h * m + j]; });
    for (int j = threadIdx.x; j < m; j += blockDim.x) {
      inverse_profile[j] = 1 / fmaxf(rule.profile[image * rule.profile_stride + j], kSmallestNoise);
      head_bias[j] = rule.head_bias[j];
      if (j < kFeatures) hidden_bias[j] = rule.hidden_bias[j];
    }
  }
};

template <int C>
__global__ void __launch_bounds__(32 * kShrinkWarps, 2)
    shrink_adaptive_kernel(const ShrinkArgs<AdaptiveRule> a, const BandPlan plan) {
  require_tensor_cores();
  auto& weights = *reinterpret_cast<AdaptiveWeights<C>*>(shared_memory());
  Band<AdaptiveRule, C> band(a, plan, shared_memory() + sizeof weights);
  weights.load(a.rule, band.image());
  const int lane = threadIdx.x % 32, t = band.lane_col, second = band.second_patch();

  band.march([&] {
    // Element i of a tile belongs to patch i / 2 and to number 2t + i % 2 of the tile's 8.
    auto place = [&](int c, int i) { return band.at(c, 2 * t + i % 2) + i / 2 * second; };
    float inverse_sigma[2], finite[2];
    PATCHPCA_EACH(half, 2) {
      const float sigma = band.sigma(half);
      inverse_sigma[half] = 1 / (sigma < kSmallestNoise ? kSmallestNoise : sigma);
      finite[half] = sigma == INFINITY ? 0.0f : sigma == sigma ? 1.0f : sigma;
    }

    float coefficients[C][8][4] = {}, centre[C][2];
    PATCHPCA_EACH(c, C)
      PATCHPCA_EACH(half, 2) centre[c][half] = band.pixels[band.at(c, 4) + half * second + 4];
    PATCHPCA_EACH(x, 8) {
      uint32_t column[C][4];
      PATCHPCA_EACH(c, C)
        PATCHPCA_EACH(i, 4) {
          column[c][i % 2 * 2 + i / 2] =
              round_to_tf32(band.pixels[place(c, i) + x] - centre[c][i / 2]);
        }
      PATCHPCA_EACH(tile, 8) {
        const uint32_t pair = weights.analysis[x / 2][tile / 2][lane].of[tile % 2][x % 2];
        const uint32_t b0 = __float_as_uint(unpack_f16(pair, 0)),
                       b1 = __float_as_uint(unpack_f16(pair, 1));
        PATCHPCA_EACH(c, C) mma_tf32(coefficients[c][tile], column[c], b0, b1);
      }
    }
    auto component = [&](int tile, int i) { return 8 * tile + 2 * t + i % 2; };
    auto energy = [&](int c, int tile, int i) {
      const float z = coefficients[c][tile][i] * inverse_sigma[i / 2] *
                      weights.inverse_profile[component(8 * c + tile, i)];
      return fminf(z * z, kEnergyLimit);
    };

    float features[4][4];
    uint32_t operand[2][4];
    PATCHPCA_EACH(tile, 4)
      PATCHPCA_EACH(i, 4) features[tile][i] = kEnergyFloor;
    PATCHPCA_EACH(c, C)
      PATCHPCA_EACH(step, 4) {
        float energies[2][4];
        PATCHPCA_EACH(tile, 2)
          PATCHPCA_EACH(i, 4) energies[tile][i] = energy(c, 2 * step + tile, i);
        as_operand<true>(operand[0], energies);
        PATCHPCA_EACH(pair, 2)
          multiply_pair<true>(features + 2 * pair, operand[0],
                              weights.pool[4 * c + step][pair][lane]);
      }

    float hidden[4][4];
    PATCHPCA_EACH(tile, 4)
      PATCHPCA_EACH(i, 4) {
        features[tile][i] = fast_log(features[tile][i]);
        hidden[tile][i] = weights.hidden_bias[component(tile, i)];
      }
    PATCHPCA_EACH(step, 2) {
      as_operand<false>(operand[step], features + 2 * step);
      PATCHPCA_EACH(pair, 2)
        multiply_pair<false>(hidden + 2 * pair, operand[step], weights.hidden[step][pair][lane]);
    }
    PATCHPCA_EACH(tile, 4)
      PATCHPCA_EACH(i, 4) hidden[tile][i] = features[tile][i] + fmaxf(hidden[tile][i], 0.0f);
    PATCHPCA_EACH(step, 2) as_operand<false>(operand[step], hidden + 2 * step);

    float weight[2];
    uint32_t residual[C][4][4];
    PATCHPCA_EACH(c, C)
      PATCHPCA_EACH(pair, 4) {
        float values[2][4];
        PATCHPCA_EACH(tile, 2)
          PATCHPCA_EACH(i, 4)
            values[tile][i] = weights.head_bias[component(8 * c + 2 * pair + tile, i)];
        PATCHPCA_EACH(step, 2)
          multiply_pair<false>(values, operand[step], weights.head[step][4 * c + pair][lane]);
        PATCHPCA_EACH(tile, 2)
          PATCHPCA_EACH(i, 4) {
            const float root = values[tile][i] * finite[i / 2];
            values[tile][i] =
                fast_reciprocal(1 + root * root + kOwnShare * energy(c, 2 * pair + tile, i));
          }
        if (c == 0 && pair == 0) {
          PATCHPCA_EACH(half, 2) {
            weight[half] = from_lane(values[0][2 * half], lane - t) * band.exists(half);
            band.set_weight(half, weight[half]);
          }
        }
        PATCHPCA_EACH(tile, 2)
          PATCHPCA_EACH(i, 4)
            values[tile][i] *= weight[i / 2] * coefficients[c][2 * pair + tile][i];
        as_operand<true>(residual[c][pair], values);
      }

    PATCHPCA_EACH(pair, 4) {
      float columns[C][2][4] = {};
      PATCHPCA_EACH(step, 4)
        PATCHPCA_EACH(c, C)
          multiply_pair<true>(columns[c], residual[c][step], weights.synthesis[step][pair][lane]);
      PATCHPCA_EACH(tile, 2) {
        const int x = 2 * pair + tile;
        PATCHPCA_EACH(c, C)
          PATCHPCA_EACH(i, 4) columns[c][tile][i] += band.sums[place(c, i) + x];
        PATCHPCA_EACH(c, C)
          PATCHPCA_EACH(i, 4) band.sums[place(c, i) + x] = columns[c][tile][i];
        band.finish_column(x);
      }
    }
  });
}

template <int C, class Device>
void launch_adaptive(const ShrinkArgs<AdaptiveRule>& a, Device& device) {
  const BandPlan plan(a, sizeof(AdaptiveWeights<C>), device.multiprocessors);
  device.launch(shrink_adaptive_kernel<C>, a.in.batch * plan.down * plan.across, 32 * plan.warps,
                plan.bytes, a, plan);
}

template <class Device>
void launch(const ShrinkArgs<AdaptiveRule>& a, Device& device) {
  a.in.channels == 1 ? launch_adaptive<1>(a, device) : launch_adaptive<3>(a, device);
}

}  // namespace patchpca
