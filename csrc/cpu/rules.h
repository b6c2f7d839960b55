// The two gain rules, on a strip of patches: lane i of every vector belongs to patch i.
//
// A rule reads `patches.pixel(i, lane)`, number i of the patch, and `patches.sigma`. It scales
// `patches.weight`, which starts at 1 (0 for a lane without a patch), and hands its weighted result
// to `patches.add(i, lane, value)`.

Buffer transposed(const float* matrix, int64_t rows, int64_t cols) {
  Buffer result(rows * cols, false);
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t c = 0; c < cols; ++c) result[c * rows + r] = matrix[r * cols + c];
  return result;
}

#define FINISH(o, lane, sum) [&](int o, int lane, Vec sum) __attribute__((always_inline))
#define EACH_VECTOR(lane) UNROLL for (int lane = 0; lane < kStrip; lane += kLanes)

class FixedStrip {
 public:
  using Rule = FixedRule;
  static constexpr bool kResidual = false;

  explicit FixedStrip(const ShrinkArgs<Rule>& a)
      : rule_(a.rule),
        d_(int(a.in.channels * a.patch * a.patch)),
        m_(int(a.rule.components)),
        back_(transposed(a.rule.basis, d_, m_)),
        centred_(int64_t(d_) * kStrip, false),
        shrunk_(int64_t(m_) * kStrip, false) {}

  void start_image(int64_t) {}

  template <class Patches>
  void operator()(Patches& patches) {
    float *centred = centred_, *shrunk = shrunk_;
    for (int i = 0; i < d_; ++i)
      EACH_VECTOR(lane) store(centred + i * kStrip + lane, patches.pixel(i, lane) - rule_.mean[i]);
    product(
        rule_.basis, m_, m_, d_, Strips{centred}, FINISH(j, lane, coefficient) {
          const Vec sigma = load(patches.sigma + lane), eigenvalue = splat(rule_.eigenvalues[j]);
          const Vec total = eigenvalue + sigma * sigma;
          const Vec gain =
              sigma == 0.0f ? splat(1) : eigenvalue / (total == 0.0f ? splat(1) : total);
          store(shrunk + j * kStrip + lane, gain * coefficient);
        });
    product(
        back_, d_, d_, m_, Strips{shrunk}, FINISH(i, lane, value) {
          patches.add(i, lane, (value + rule_.mean[i]) * load(patches.weight + lane));
        });
  }

 private:
  const Rule rule_;
  const int d_, m_;
  Buffer back_, centred_, shrunk_;
};

class AdaptiveStrip {
 public:
  using Rule = AdaptiveRule;
  static constexpr bool kResidual = true;  // the result is subtracted, and works on rotated colours

  explicit AdaptiveStrip(const ShrinkArgs<Rule>& a)
      : rule_(a.rule),
        channels_(int(a.in.channels)),
        back_(transposed(a.rule.basis, n, n)),
        inverse_profile_(channels_ * n),
        coefficients_(int64_t(channels_) * n * kStrip, false),
        scratch_(n * kStrip, false),
        features_(kFeatures * kStrip, false),
        hidden_(kFeatures * kStrip, false) {}

  void start_image(int64_t image) {
    const float* profile = rule_.profile + image * rule_.profile_stride;
    for (int j = 0; j < channels_ * n; ++j)
      inverse_profile_[j] = 1 / std::max(profile[j], kSmallestNoise);
  }

  template <class Patches>
  void operator()(Patches& patches) {
    float *scratch = scratch_, *features = features_, *hidden = hidden_;
    alignas(64) float inverse_sigma[kStrip], finite[kStrip];
    EACH_VECTOR(lane) {
      const Vec sigma = load(patches.sigma + lane);
      store(inverse_sigma + lane, 1.0f / at_least(sigma, kSmallestNoise));
      store(finite + lane, sigma == INFINITY ? splat(0) : splat(1));
    }
    auto energy = [&](Vec coefficient, int j, int lane) __attribute__((always_inline)) {
      const Vec z = coefficient * load(inverse_sigma + lane) * inverse_profile_[j];
      return at_most(z * z, kEnergyLimit);
    };

    for (int c = 0; c < channels_; ++c) {
      float* coefficients = coefficients_ + c * n * kStrip;
      // The basis ignores a constant. Taking one out first keeps data far from zero accurate.
      EACH_VECTOR(lane) {
        const Vec centre = patches.pixel(c * n, lane);
        for (int i = 1; i < n; ++i)
          store(scratch + i * kStrip + lane, patches.pixel(c * n + i, lane) - centre);
      }
      product(rule_.basis + n, n, n, n - 1, Strips{scratch + kStrip}, StoreStrips{coefficients});
      for (int j = 0; j < n; ++j)
        EACH_VECTOR(lane)
          store(scratch + j * kStrip + lane,
                energy(load(coefficients + j * kStrip + lane), c * n + j, lane));
      product(
          rule_.pool + c * n * kFeatures, kFeatures, kFeatures, n, Strips{scratch},
          FINISH(f, lane, pooled) {
            float* at = features + f * kStrip + lane;
            store(at, pooled + (c ? load(at) : splat(kEnergyFloor)));
          });
    }
    for (int i = 0; i < kFeatures * kStrip; i += kLanes)
      store(features + i, logarithm(load(features + i)));
    product(
        rule_.hidden, kFeatures, kFeatures, kFeatures, Strips{features}, FINISH(f, lane, sum) {
          const Vec value =
              load(features + f * kStrip + lane) + at_least(sum + rule_.hidden_bias[f], 0);
          store(hidden + f * kStrip + lane, value);
        });

    for (int c = 0; c < channels_; ++c) {
      const float* coefficients = coefficients_ + c * n * kStrip;
      product(rule_.head + c * n, channels_ * n, n, kFeatures, Strips{hidden},
              StoreStrips{scratch});
      auto total = [&](int j, int lane) __attribute__((always_inline)) {
        const Vec t =
            (load(scratch + j * kStrip + lane) + rule_.head_bias[c * n + j]) * load(finite + lane);
        return 1.0f + t * t +
               kOwnShare * energy(load(coefficients + j * kStrip + lane), c * n + j, lane);
      };
      if (c == 0)
        EACH_VECTOR(lane)
          store(patches.weight + lane, load(patches.weight + lane) / total(0, lane));
      for (int j = 0; j < n; ++j) {
        EACH_VECTOR(lane) {
          const Vec weighted = load(coefficients + j * kStrip + lane) * load(patches.weight + lane);
          store(scratch + j * kStrip + lane, weighted / total(j, lane));
        }
      }
      product(
          back_, n, n, n, Strips{scratch},
          FINISH(i, lane, value) { patches.add(c * n + i, lane, value); });
    }
  }

 private:
  static constexpr int n = kPatchPixels;
  const Rule rule_;
  const int channels_;
  Buffer back_, inverse_profile_, coefficients_, scratch_, features_, hidden_;
};
