// The arithmetic of the separable rule, on vectors whose lanes are patches.

constexpr int kCell = kSeparableStride;  // a patch is two cells a side
constexpr int kSide = kAdaptivePatch;

// A basis of 8 whose even rows are symmetric and whose odd rows are antisymmetric. Sums and
// differences of mirrored pixels therefore halve the products.
class MirroredBasis {
 public:
  explicit MirroredBasis(const float* half) {
    for (int i = 0; i < kSide * kCell; ++i) half_[i / kCell][i % kCell] = splat(half[i]);
  }

  // Hands each coefficient to `put(k, value)`.
  template <class Pixel, class Put>
  INLINE void analyse(Pixel pixel, Put put) const {
    Vec even[kCell], odd[kCell];
    UNROLL for (int j = 0; j < kCell; ++j) {
      const Vec a = pixel(j), b = pixel(kSide - 1 - j);
      even[j] = a + b, odd[j] = a - b;
    }
    put(0, dot<0>(0, even));
    // The other even rows sum to zero. Taking a term out makes that exact, so flat stays flat.
    UNROLL for (int j = 1; j < kCell; ++j) even[j] -= even[0];
    UNROLL for (int k = 1; k < kSide; ++k) put(k, k % 2 ? dot<0>(k, odd) : dot<1>(k, even));
  }

  // Hands each pixel to `put(j, value)`.
  template <class Coefficient, class Put>
  INLINE void synthesise(Coefficient coefficient, Put put) const {
    Vec sums[2][kCell];
    UNROLL for (int k = 0; k < kSide; ++k) {
      const Vec c = coefficient(k);
      UNROLL for (int j = 0; j < kCell; ++j) sums[k % 2][j] =
          k < 2 ? half_[k][j] * c : sums[k % 2][j] + half_[k][j] * c;
    }
    UNROLL for (int j = 0; j < kCell; ++j) {
      put(j, sums[0][j] + sums[1][j]);
      put(kSide - 1 - j, sums[0][j] - sums[1][j]);
    }
  }

 private:
  template <int First>
  INLINE Vec dot(int k, const Vec* terms) const {
    Vec sum = half_[k][First] * terms[First];
    UNROLL for (int j = First + 1; j < kCell; ++j) sum += half_[k][j] * terms[j];
    return sum;
  }

  Vec half_[kSide][kCell];
};

// From a strip's coefficients to the part of each that is noise. For each strip call `set_sigma`,
// then `put` and `pool` for each channel, then `think`, and then `noise` for each channel.
//
// A channel has `Count` coefficients here: every `step`-th of the rule's. The others must be zero.
template <int Count>
class NoiseFinder {
 public:
  NoiseFinder(const SeparableRule& rule, int channels, int step)
      : rule_(rule),
        channels_(channels),
        step_(step),
        head_(int64_t(channels) * (kFeatures + 1) * Count, false),
        inverse_profile_(channels * Count, false),
        strips_(int64_t(channels) * kChannelPitch),
        features_(2 * kFeaturePitch, false) {
    for (int c = 0; c < channels; ++c) {
      for (int f = 0; f <= kFeatures; ++f) {
        const float* from =
            f < kFeatures ? rule.head + int64_t(f) * channels * kPatchPixels : rule.head_bias;
        for (int j = 0; j < Count; ++j)
          head_[(c * (kFeatures + 1) + f) * Count + j] = from[c * kPatchPixels + j * step];
      }
    }
  }

  void start_image(int64_t image) {
    const float* profile = rule_.profile + image * rule_.profile_stride;
    for (int j = 0; j < channels_ * Count; ++j) {
      const float noise = profile[j / Count * kPatchPixels + j % Count * step_];
      inverse_profile_[j] = 1 / std::max(noise, kSmallestNoise);
    }
    bias_ = rule_.hidden_bias + image * rule_.hidden_bias_stride;
  }

  INLINE void set_sigma(int lane, Vec sigma) {
    store(inverse_sigma_ + lane, 1.0f / at_least(sigma, kSmallestNoise));
    store(features_ + kFeatures * kStrip + lane, sigma == INFINITY ? splat(0) : splat(1));
  }

  // Takes one vector's coefficients of one channel, as `(j, value)`, for j from 1.
  INLINE auto put(int c, int lane) const {
    float* to = coefficients(c) + lane;
    const float* inverse_profile = inverse_profile_ + c * Count;
    const Vec inverse_sigma = load(inverse_sigma_ + lane), limit = limit_;
    return [=](int j, Vec value) __attribute__((always_inline)) {
      const Vec z = value * inverse_sigma * inverse_profile[j];
      store(to + j * kStrip, value);
      const Vec energy = z * z;
      store(to + (Count + j) * kStrip, limit < energy ? limit : energy);
    };
  }

  NOINLINE void pool(int c) {
    float* features = features_;
    if (c == 0) std::fill_n(features, kFeatures * kStrip, kEnergyFloor);
    product(
        rule_.pool + (int64_t(c) * kPatchPixels + step_) * kFeatures, step_ * kFeatures, kFeatures,
        Count - 1, Strips{coefficients(c) + (Count + 1) * kStrip}, FINISH(f, lane, pooled) {
          float* at = features + f * kStrip + lane;
          store(at, load(at) + pooled);
        });
  }

  NOINLINE void think() {
    static_assert(kHiddenLayers % 2 == 0, "the last layer must land in the first buffer");
    float *from = features_, *to = from + kFeaturePitch;
    for (int i = 0; i < kFeatures * kStrip; i += kLanes) store(from + i, logarithm(load(from + i)));
    for (int layer = 0; layer < kHiddenLayers; ++layer, std::swap(from, to)) {
      const float* bias = bias_ + layer * kFeatures;
      product(
          rule_.hidden + layer * kFeatures * kFeatures, kFeatures, kFeatures, kFeatures,
          Strips{from}, FINISH(f, lane, sum) {
            const int at = f * kStrip + lane;
            store(to + at, load(from + at) + at_least(sum + bias[f], 0));
          });
    }
    // The feature after the last multiplies the head's bias. All are zero where σ is infinite.
    EACH_VECTOR(lane) {
      const Vec finite = load(from + kFeatures * kStrip + lane);
      for (int f = 0; f < kFeatures; ++f)
        store(from + f * kStrip + lane, load(from + f * kStrip + lane) * finite);
    }
  }

  // `Count` strips, of which the first is zero. `meanwhile(i)` is called for each of their vectors.
  template <class Meanwhile>
  NOINLINE const float* noise(int c, Meanwhile meanwhile) {
    float* strips = coefficients(c);
    product(
        head_ + c * (kFeatures + 1) * Count, Count, Count, kFeatures + 1, Strips{features_},
        FINISH(j, lane, t) {
          float* at = strips + j * kStrip + lane;
          meanwhile(j * kVectors + lane / kLanes);
          store(at, quotient(load(at), (1.0f + kOwnShare * load(at + Count * kStrip)) + t * t));
        });
    store_zeros(strips);  // a NaN in this strip must not reach the next
    return strips;
  }

 private:
  static constexpr int kChannelPitch = 2 * Count * kStrip;  // coefficients, and then energies
  static constexpr int kFeaturePitch = (kFeatures + 1) * kStrip;

  INLINE float* coefficients(int c) const { return strips_ + int64_t(c) * kChannelPitch; }
  static INLINE void store_zeros(float* strip) {
    EACH_VECTOR(lane) store(strip + lane, Vec{});
  }

  const SeparableRule rule_;
  const int channels_, step_;
  Buffer head_, inverse_profile_, strips_, features_;
  const float* bias_ = nullptr;
  Vec limit_ = splat(kEnergyLimit);  // with a constant, GCC takes two instructions for a minimum
  alignas(64) float inverse_sigma_[kStrip];
};

// to = Σ_c factors[c] · lines[c], for `count` floats rounded up to whole vectors.
INLINE void mix_lines(float* to, const float* factors, const float* lines, int channels, int pitch,
                      int count) {
  if (channels == 3) {
    const float a = factors[0], b = factors[1], c = factors[2];
    for (int x = 0; x < count; x += kLanes)
      store(to + x,
            a * load(lines + x) + b * load(lines + pitch + x) + c * load(lines + 2 * pitch + x));
    return;
  }
  for (int c = 0; c < channels; ++c) {
    const float factor = factors[c];
    const float* line = lines + int64_t(c) * pitch;
    for (int x = 0; x < count; x += kLanes)
      store(to + x, (c ? load(to + x) : Vec{}) + factor * load(line + x));
  }
}

// Writes `count` pixels of the result from offset `at`, given what was read and what is removed.
INLINE void write_result(const SeparableArgs& a, int64_t at, const float* __restrict read,
                         const float* __restrict removed, int count) {
  float* __restrict out = a.out.data + at;
  if (a.change_only) {
    for (int x = 0; x < count; ++x) out[x] = -removed[x];
  } else if (a.noisy) {
    const float* __restrict noisy = a.noisy + at;
    const float share = *a.feedback;
    for (int x = 0; x < count; ++x) {
      const float result = read[x] - removed[x];
      out[x] = result + share * (noisy[x] - result);
    }
  } else {
    for (int x = 0; x < count; ++x) out[x] = read[x] - removed[x];
  }
}

// A cell's four pixels go to four lines, so that the same pixel of neighbouring cells is one load.
INLINE void split_cells(float* __restrict phases, int pitch, const float* __restrict line,
                        int cells) {
  _Pragma("GCC ivdep") for (int cell = 0; cell < cells; ++cell) {
    UNROLL for (int x = 0; x < kCell; ++x) phases[x * pitch + cell] = line[cell * kCell + x];
  }
}

// The reverse, from the eight pixels of each patch: cell i gets the right half of patch i − 1 and
// the left half of patch i. The first cell is left alone.
INLINE void join_cells(float* __restrict line, const float* __restrict halves, int pitch,
                       int cells) {
  for (int cell = 0; cell < cells - 1; ++cell) {
    UNROLL for (int x = 0; x < kCell; ++x) line[(cell + 1) * kCell + x] =
        halves[(kCell + x) * pitch + cell] + halves[x * pitch + cell + 1];
  }
}
