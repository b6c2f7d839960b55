// The paper's gain with a dense basis of any size, to float32 accuracy on tensor cores: each
// operand is split into two tf32 halves, and three products replace one.
#pragma once
#include "band.h"

namespace patchpca {

constexpr int kComponentTiles = 8;  // of 8 components each, held in registers at a time

struct SplitFragment {
  uint32_t high[4], low[4];

  __device__ SplitFragment(float a0, float a1, float a2, float a3) {
    const float values[4] = {a0, a1, a2, a3};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = round_to_tf32(values[i]);
      low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
    }
  }

  // Tensor cores round toward zero as they add, so the long sum is kept outside them.
  __device__ void multiply_add(float (&sum)[4], float b0, float b1) const {
    const SplitFragment b(b0, b1, 0, 0);
    float part[4] = {};
    mma_tf32(part, low, b.high[0], b.high[1]);
    mma_tf32(part, high, b.low[0], b.low[1]);
    mma_tf32(part, high, b.high[0], b.high[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += part[i];
  }
};

// A patch goes by columns: 8 of a column's C·p numbers make one side of a product, so that no two
// lanes add to the same pixel. Lane t holds numbers, or components, 2t and 2t + 1 of the 8.
__global__ void __launch_bounds__(32 * kShrinkWarps, 2)
    shrink_fixed_kernel(const ShrinkArgs<FixedRule> a, const BandPlan plan) {
  require_tensor_cores();
  Band<FixedRule, 0> band(a, plan, shared_memory());
  const int g = band.lane_row, t = band.lane_col, p = band.p(), second = band.second_patch();
  const int column = band.channels() * p, m = int(a.rule.components);
  auto basis = [&](int number, int x, int j) {
    return number < column && j < m ? __ldg(a.rule.basis + (number * p + x) * m + j) : 0.0f;
  };
  auto mean = [&](int number, int x) { return __ldg(a.rule.mean + number * p + x); };

  band.march([&] {
    const float sigma[2] = {band.sigma(0), band.sigma(1)};
    const float weight[2] = {float(band.exists(0)), float(band.exists(1))};
    band.set_weight(0, weight[0]);
    band.set_weight(1, weight[1]);
    for (int first = 0; first < max(m, 1); first += 8 * kComponentTiles) {
      float coefficients[kComponentTiles][4] = {};
      for (int base = 0; base < column; base += 8) {
        const int number = base + 2 * t;
        const int at[2] = {band.at(number / p, number % p),
                           band.at((number + 1) / p, (number + 1) % p)};
        for (int x = 0; x < p; ++x) {
          auto centred = [&](int i, int offset) {
            return number + i < column ? band.pixels[at[i] + x + offset] - mean(number + i, x)
                                       : 0.0f;
          };
          const SplitFragment patch(centred(0, 0), centred(0, second), centred(1, 0),
                                    centred(1, second));
#pragma unroll
          for (int tile = 0; tile < kComponentTiles; ++tile) {
            const int j = first + 8 * tile;
            if (j < m)
              patch.multiply_add(coefficients[tile], basis(number, x, j + g),
                                 basis(number + 1, x, j + g));
          }
        }
      }

#pragma unroll
      for (int tile = 0; tile < kComponentTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int j = first + 8 * tile + 2 * t + i % 2;
          const float eigenvalue = j < m ? __ldg(a.rule.eigenvalues + j) : 0.0f;
          const float total = eigenvalue + sigma[i / 2] * sigma[i / 2];
          coefficients[tile][i] *=
              sigma[i / 2] == 0 ? 1.0f : eigenvalue / (total == 0 ? 1.0f : total);
        }
      }

      for (int x = 0; x < p; ++x) {
        for (int base = 0; base < column; base += 8) {
          float values[4] = {};
#pragma unroll
          for (int tile = 0; tile < kComponentTiles; ++tile) {
            const int j = first + 8 * tile;
            const float (&c)[4] = coefficients[tile];
            if (j < m)
              SplitFragment(c[0], c[2], c[1], c[3])
                  .multiply_add(values, basis(base + g, x, j + 2 * t),
                                basis(base + g, x, j + 2 * t + 1));
          }
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const int number = base + 2 * t + i;
            if (number >= column) continue;
            float* sum = band.sums + band.at(number / p, number % p) + x;
            const float offset = first == 0 ? mean(number, x) : 0.0f;
            sum[0] += weight[0] * (values[i] + offset);
            sum[second] += weight[1] * (values[i + 2] + offset);
          }
        }
        band.finish_column(x);
      }
    }
  });
}

template <class Device>
void launch(const ShrinkArgs<FixedRule>& a, Device& device) {
  const BandPlan plan(a, 0, device.multiprocessors);
  device.launch(shrink_fixed_kernel, a.in.batch * plan.down * plan.across, 32 * plan.warps,
                plan.bytes, a, plan);
}

}  // namespace patchpca
