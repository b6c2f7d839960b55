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

// The strips that the network fills. Each may overwrite any but the one before it.
struct Activations {
  float* energies;  // of the groups, after a strip of zeros
  float* pooled;
  float* layers[kHiddenLayers + 1];
  float* scores;  // of the groups: t, before each coefficient's bias
};

// From a strip's coefficients to the part of each that is noise. For each vector of a strip call
// `start`, and `put` for each channel. Then call `think`, and then `noise`.
//
// Coefficients with equal rows of `pool` and equal columns of `head` are a group, and go through
// both products as one. In a rule with no such ties, each coefficient is a group.
//
// A channel has `Count` coefficients here, of which neighbours are `step` apart in the rule. So 64
// with a step of 8 run down the columns. Any others must be zero.
template <int Count>
class NoiseFinder {
 public:
  struct Term {
    float inverse_profile, own_scale, head_bias;
    // Where its group's strip starts, and the strip that its energy is added to: that or zeros.
    int group, so_far;
  };

  NoiseFinder(const SeparableRule& rule, int channels, int step, bool finds_ties = true)
      : rule_(rule),
        step_(step),
        terms_(channels * Count),
        leaders_(grouped(finds_ties)),
        pool_(groups() * kFeatures, false),
        head_(groups() * kFeatures, false),
        coefficients_(int64_t(channels) * Count * kStrip, false),
        strips_((1 + groups() + 2 * kFeatures) * kStrip) {
    const int count = groups(), *leaders = leaders_.data();
    for (int g = 0; g < count; ++g)
      std::copy_n(rule.pool + leaders[g] * kFeatures, kFeatures, pool_ + g * kFeatures);
    for (int f = 0; f < kFeatures; ++f) {
      const float* row = rule.head + f * channels * kPatchPixels;
      std::transform(leaders, leaders + count, head_ + f * count, [&](int j) { return row[j]; });
    }
    float *wide = strips_ + kStrip, *one = wide + groups() * kStrip,
          *other = one + kFeatures * kStrip;
    now = {wide, one, {one, other, one}, wide};
  }

  Activations now;

  int groups() const { return int(leaders_.size()); }
  int leader(int group) const { return leaders_[group]; }  // its first coefficient in the rule
  int in_rule(int i) const {
    return i / Count * kPatchPixels + i % kSide * step_ + i % Count / kSide;
  }
  const float* pool() const { return pool_; }  // (groups, kFeatures)
  const float* head() const { return head_; }  // (kFeatures, groups)

  void start_image(int64_t image) {
    const float* profile = rule_.profile + image * rule_.profile_stride;
    for (int i = 0; i < int(terms_.size()); ++i) {
      terms_[i].inverse_profile = 1 / std::max(profile[in_rule(i)], kSmallestNoise);
      terms_[i].own_scale = terms_[i].inverse_profile * std::sqrt(kOwnShare);
    }
    bias_ = rule_.hidden_bias + image * rule_.hidden_bias_stride;
  }

  INLINE void start(int lane, Vec sigma) {
    store(inverse_sigma_ + lane, 1.0f / at_least(sigma, kSmallestNoise));
    store(finite_ + lane, sigma == INFINITY ? splat(0) : splat(1));
  }

  // One vector of one channel. Its functions take the number of a coefficient, from 1.
  struct Channel {
    const Term* terms;
    float *coefficients, *energies, *scores;
    Vec inverse_sigma, finite, limit, own_limit;

    INLINE Vec coefficient(int j) const { return load(coefficients + j * kLanes); }
    INLINE Vec scaled(int j, Vec value) const {
      return value * inverse_sigma * terms[j].inverse_profile;
    }
    INLINE void put(int j, Vec value) const {
      const Vec z = scaled(j, value), energy = limit < z * z ? limit : z * z;
      store(energies + terms[j].group, load(energies + terms[j].so_far) + energy);
      store(coefficients + j * kLanes, value);
    }
    INLINE Vec t(int j) const {
      return load(scores + terms[j].group) + finite * terms[j].head_bias;
    }
    // `value` times the share of coefficient j that is noise.
    INLINE Vec share(int j, Vec value) const {
      const Vec own = coefficient(j) * inverse_sigma * terms[j].own_scale;
      const Vec total = (1.0f + t(j) * t(j)) + own * own;
      return quotient(value, own_limit < total ? own_limit : total);
    }
    INLINE Vec noise(int j) const { return share(j, coefficient(j)); }
  };

  INLINE Channel channel(int c, int lane) const {
    return {terms_.data() + c * Count,
            coefficients_ + (int64_t(c) * kStrip + lane) * Count,
            now.energies + lane,
            now.scores + lane,
            load(inverse_sigma_ + lane),
            load(finite_ + lane),
            limit_,
            limit_ * kOwnShare};
  }

  // `meanwhile` is called some hundreds of times amid the products, and is then returned.
  template <class Meanwhile>
  NOINLINE Meanwhile think(Meanwhile meanwhile) const {
    const Activations a = now;
    auto strips = [&](const float* first) {
      return [&, first ](int i) __attribute__((always_inline)) {
        meanwhile();
        return first + i * kStrip;
      };
    };
    product(
        pool_, kFeatures, kFeatures, groups(), Strips{a.energies},
        FINISH(f, lane, sum) { store(a.pooled + f * kStrip + lane, sum + kEnergyFloor); });
    for (int i = 0; i < kFeatures * kStrip; i += kLanes)
      store(a.layers[0] + i, logarithm(load(a.pooled + i)));
    for (int layer = 0; layer < kHiddenLayers; ++layer) {
      const float *bias = bias_ + layer * kFeatures, *from = a.layers[layer];
      float* to = a.layers[layer + 1];
      product(
          rule_.hidden + layer * kFeatures * kFeatures, kFeatures, kFeatures, kFeatures,
          strips(from), FINISH(f, lane, sum) {
            const int at = f * kStrip + lane;
            store(to + at, load(from + at) + at_least(sum + bias[f], 0));
          });
    }
    product(
        head_, groups(), groups(), kFeatures, strips(a.layers[kHiddenLayers]),
        FINISH(g, lane, sum) { store(a.scores + g * kStrip + lane, sum * load(finite_ + lane)); });
    return meanwhile;
  }

 private:
  // A coefficient may join the group of the one above it, to its left, or in the channel before.
  std::vector<int> grouped(bool finds_ties) {
    const int m = int(terms_.size()) / Count * kPatchPixels;
    // Many columns at once, since a small image would notice a walk down each.
    constexpr int kApart[] = {1, kSide, kPatchPixels};
    const Buffer differs(3 * m, false);
    for (int way = 0; finds_ties && way < 3; ++way) {
      for (int next = kApart[way]; next < m; next += kLanes) {
        const int j = std::min(next, m - kLanes);
        Vec found{};
        for (int f = 0; f < kFeatures; ++f) {
          const float* at = rule_.head + f * m + j;
          found = load(at) == load(at - kApart[way]) ? found : splat(1);
        }
        store(differs + way * m + j, found);
      }
    }
    auto tied = [&](int a, int b) {
      const int way = a - b == kApart[0] ? 0 : a - b == kApart[1] ? 1 : 2;
      const float *one = rule_.pool + a * kFeatures, *other = rule_.pool + b * kFeatures;
      return a - b == kApart[way] && !differs[way * m + a] &&
             !std::memcmp(one, other, kFeatures * sizeof *one);
    };
    std::vector<int> leaders;
    for (int i = 0; i < int(terms_.size()); ++i) {
      if (i % Count == 0) continue;
      int group = int(leaders.size()) * kStrip;
      for (const int other : {i - 1, i - kSide, i - Count})
        if (finds_ties && other > 0 && other % Count && tied(in_rule(i), in_rule(other))) {
          group = terms_[other].group;
          break;
        }
      const bool leads = group == int(leaders.size()) * kStrip;
      if (leads) leaders.push_back(in_rule(i));
      terms_[i] = {0, 0, rule_.head_bias[in_rule(i)], group, leads ? -kStrip : group};
    }
    return leaders;
  }

  const SeparableRule rule_;
  const int step_;
  std::vector<Term> terms_;
  const std::vector<int> leaders_;
  Buffer pool_, head_, coefficients_, strips_;
  const float* bias_ = nullptr;
  Vec limit_ = splat(kEnergyLimit);  // with a constant, GCC takes two instructions for a minimum
  alignas(64) float inverse_sigma_[kStrip], finite_[kStrip];
};

// Calls `body` with a function of x that gives a vector of Σ_c factors[c] · lines[c].
template <class Body>
INLINE void with_mixed(const float* factors, const float* lines, int channels, int64_t pitch,
                       Body body) {
  if (channels == 3) {
    const float a = factors[0], b = factors[1], c = factors[2];
    return body(GET(x) {
      return a * load(lines + x) + b * load(lines + pitch + x) + c * load(lines + 2 * pitch + x);
    });
  }
  const float first = factors[0];
  body(GET(x) {
    Vec sum = first * load(lines + x);
    for (int c = 1; c < channels; ++c) sum += factors[c] * load(lines + c * pitch + x);
    return sum;
  });
}

// The same sum for `count` floats, rounded up to whole vectors.
INLINE void mix_lines(float* to, const float* factors, const float* lines, int channels, int pitch,
                      int count) {
  with_mixed(
      factors, lines, channels, pitch, [&](auto mixed) __attribute__((always_inline)) {
        for (int x = 0; x < count; x += kLanes) store(to + x, mixed(x));
      });
}

// Writes `count` pixels of the result from offset `at`. What is removed from those that were read
// is a mix of `lines`. Both may be read a vector beyond their end.
INLINE void write_result(const SeparableArgs& a, int64_t at, const float* read, const float* unmix,
                         const float* lines, int pitch, int count) {
  float* out = a.out.data + at;
  const float* noisy = a.noisy ? a.noisy + at : nullptr;
  const float share = noisy ? *a.feedback : 0;
  const bool change_only = a.change_only;
  float few[kLanes];
  if (count < kLanes) {
    std::fill_n(few, kLanes, 0.0f);
    if (noisy) std::copy_n(noisy, count, few), noisy = few;
    out = few;
  }
  with_mixed(
      unmix, lines, int(a.in.channels), pitch, [&](auto removed) __attribute__((always_inline)) {
        for (int next = 0, last = std::max(count - kLanes, 0); next < count; next += kLanes) {
          const int x = std::min(next, last);
          const Vec result = change_only ? -removed(x) : load(read + x) - removed(x);
          store(out + x, noisy ? result + share * (load(noisy + x) - result) : result);
        }
      });
  if (count < kLanes) std::copy_n(few, count, a.out.data + at);
}

// A cell's four pixels go to four lines, so that the same pixel of neighbouring cells is one load.
INLINE void split_cells(float* __restrict phases, int pitch, const float* __restrict line,
                        int cells) {
  INDEPENDENT for (int cell = 0; cell < cells; ++cell) {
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
