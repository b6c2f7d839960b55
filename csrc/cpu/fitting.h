// One pass of the separable rule and its gradients, for fitting. patchpca/training/passes.py has
// the same in torch, and says what each operand is.
//
// Crops lie along the last axis of every operand, so a vector holds one patch of kLanes crops, and
// a strip holds kVectors such vectors.

class FittingPass {
 public:
  explicit FittingPass(const FittingArgs& a)
      : a_(a),
        w_(a.value),
        channels_(int(a.channels)),
        m_(channels_ * n),
        vectors_(a.patch_rows * a.patch_cols * (a.batch / kLanes)),
        saved_rows_(2 * m_ + (kHiddenLayers + 2) * kFeatures),
        analysis_t_(transposed(w_.analysis, p, p)),
        synthesis_t_(transposed(w_.synthesis, p, p)) {}

  void forward() {
    Buffer energy(m_ * kStrip);
    for (int64_t strip = 0; strip * kVectors < vectors_; ++strip) {
      const Saved s = start(strip);
      for (int c = 0; c < channels_; ++c) {
        gather(w_.x, c, false, patch_);
        along_rows(analysis_t_, patch_, half_);
        along_columns(analysis_t_, half_, s.coefficients + c * n * kStrip);
        std::fill_n(s.coefficients + c * n * kStrip, kStrip, 0.0f);
      }
      energies(s, energy);
      product(
          w_.pool, kFeatures, kFeatures, m_, Strips{energy}, FINISH(f, lane, sum) {
            store(s.pooled + f * kStrip + lane, sum + kEnergyFloor);
            store(s.layer(0) + f * kStrip + lane, logarithm(sum + kEnergyFloor));
          });
      for (int l = 0; l < kHiddenLayers; ++l)
        product(
            w_.hidden + l * kFeatures * kFeatures, kFeatures, kFeatures, kFeatures,
            Strips{s.layer(l)}, FINISH(f, lane, sum) {
              const Vec bias = load(of_crop(w_.hidden_bias, l * kFeatures + f, lane));
              const int at = f * kStrip + lane;
              store(s.layer(l + 1) + at, load(s.layer(l) + at) + at_least(sum + bias, 0));
            });
      product(
          w_.head, m_, m_, kFeatures, Strips{s.layer(kHiddenLayers)}, FINISH(j, lane, sum) {
            store(s.t + j * kStrip + lane, sum + load(of_crop(w_.head_bias, j, lane)));
          });
      for (int c = 0; c < channels_; ++c) {
        for (int i = 0, at = c * n * kStrip; i < n * kStrip; i += kLanes, at += kLanes)
          store(spectrum_ + i,
                load(s.coefficients + at) * share(load(s.t + at), load(energy + at)));
        along_columns(w_.synthesis, spectrum_, half_);
        along_rows(w_.synthesis, half_, patch_);
        scatter(patch_, c, true, a_.removed);
      }
    }
  }

  // Adds to every gradient, of which those of the bases may be null. `a.removed` holds the
  // gradient of the result.
  void backward() {
    const FittingOperands& d = a_.gradient;
    const Buffer head_t = transposed(w_.head, kFeatures, m_);
    const Buffer pool_t = transposed(w_.pool, m_, kFeatures);
    std::vector<Buffer> hidden_t;
    for (int l = 0; l < kHiddenLayers; ++l)
      hidden_t.push_back(transposed(w_.hidden + l * kFeatures * kFeatures, kFeatures, kFeatures));
    // A matrix's gradient is summed over a chunk of strips at once, and over the lanes at the end.
    constexpr int kChunk = 16 / kVectors, kSquare = kFeatures * kFeatures;
    const int wide = m_ * kStrip, narrow = kFeatures * kStrip, pitch = saved_rows_ * kStrip;
    Buffer energies_of(kChunk * wide), d_ts(kChunk * wide), d_pooleds(kChunk * narrow);
    Buffer d_sums(kChunk * kHiddenLayers * narrow), d_c(wide), d_energy(wide), d_h(narrow);
    Buffer d_pool(m_ * kFeatures * kLanes), d_head(m_ * kFeatures * kLanes);
    Buffer d_hidden(kHiddenLayers * kSquare * kLanes), d_analysis(n * kLanes),
        d_synthesis(n * kLanes), other(n * kStrip);

    const int64_t strips = ceil_div<int64_t>(vectors_, kVectors);
    for (int64_t first = 0; first < strips; first += kChunk) {
      const int count = int(std::min<int64_t>(kChunk, strips - first));
      for (int k = 0; k < count; ++k) {
        const Saved s = start(first + k);
        float *energy = energies_of + k * wide, *d_t = d_ts + k * wide;
        float* d_pooled = d_pooleds + k * narrow;
        energies(s, energy);
        for (int c = 0; c < channels_; ++c) {
          gather(a_.removed, c, true, patch_);
          along_rows(synthesis_t_, patch_, half_);
          along_columns(synthesis_t_, half_, other);
          for (int j = 0; j < n; ++j)
            EACH_VECTOR(lane) {
              const int i = j * kStrip + lane, at = c * n * kStrip + i;
              const Vec t = load(s.t + at), removed_share = share(t, load(energy + at));
              const Vec removed = load(s.coefficients + at) * removed_share;
              const Vec direct = load(other + i) * removed_share, d_total = -direct * removed;
              store(spectrum_ + i, removed);
              store(d_c + at, direct);
              store(d_energy + at, kOwnShare * d_total);
              store(d_t + at, 2.0f * t * d_total);
              add(of_crop(d.head_bias, c * n + j, lane), 2.0f * t * d_total);
            }
          if (!d.synthesis) continue;
          along_columns(w_.synthesis, spectrum_, other);
          basis_gradient(spectrum_, other, d_synthesis);
        }
        product(head_t, kFeatures, kFeatures, m_, Strips{d_t}, StoreStrips{d_h});
        for (int l = kHiddenLayers - 1; l >= 0; --l) {
          float* d_sum = d_sums + (l * kChunk + k) * narrow;
          for (int f = 0; f < kFeatures; ++f)
            EACH_VECTOR(lane) {
              const int at = f * kStrip + lane;
              const Vec passed =
                  load(s.layer(l + 1) + at) > load(s.layer(l) + at) ? load(d_h + at) : Vec{};
              store(d_sum + at, passed);
              add(of_crop(d.hidden_bias, l * kFeatures + f, lane), passed);
            }
          product(
              hidden_t[l], kFeatures, kFeatures, kFeatures, Strips{d_sum},
              FINISH(f, lane, sum) { add(d_h + f * kStrip + lane, sum); });
        }
        for (int i = 0; i < narrow; i += kLanes)
          store(d_pooled + i, load(d_h + i) / load(s.pooled + i));
        product(
            pool_t, m_, m_, kFeatures, Strips{d_pooled},
            FINISH(j, lane, sum) { add(d_energy + j * kStrip + lane, sum); });
        EACH_VECTOR(lane) {
          const int64_t patch = places_[lane / kLanes].patch;
          const Vec of_patch = load(w_.patch_precision + patch);
          Vec d_of_patch{};
          for (int j = 0; j < m_; ++j) {
            const int at = j * kStrip + lane;
            const Vec c = load(s.coefficients + at), slope = load(d_energy + at) * c;
            const Vec of_component = load(of_crop(w_.component_precision, j, lane));
            add(d_c + at, 2.0f * slope * of_patch * of_component);
            add(of_crop(d.component_precision, j, lane), slope * c * of_patch);
            d_of_patch += slope * c * of_component;
          }
          add(d.patch_precision + patch, d_of_patch);
        }
        for (int c = 0; c < channels_; ++c) {
          float* d_spectrum = d_c + c * n * kStrip;
          std::fill_n(d_spectrum, kStrip, 0.0f);
          along_columns(w_.analysis, d_spectrum, other);
          if (d.analysis) {
            gather(w_.x, c, false, patch_);
            along_rows(analysis_t_, patch_, half_);
            basis_gradient(d_spectrum, other, d_analysis);
          }
          along_rows(w_.analysis, other, patch_);
          scatter(patch_, c, false, d.x);
        }
      }
      const Saved s = saved(first);
      auto sum = [&](Operand left, int rows, Operand right, int cols, float* into) {
        outer(left, rows, right, cols, count, into);
      };
      sum({energies_of, kStrip, wide}, m_, {d_pooleds, kStrip, narrow}, kFeatures, d_pool);
      sum({d_ts, kStrip, wide}, m_, {s.layer(kHiddenLayers), kStrip, pitch}, kFeatures, d_head);
      for (int l = 0; l < kHiddenLayers; ++l)
        sum({s.layer(l), kStrip, pitch}, kFeatures, {d_sums + l * kChunk * narrow, kStrip, narrow},
            kFeatures, d_hidden + l * kSquare * kLanes);
    }

    auto total = [](const float* vectors, int i) {
      return std::accumulate(vectors + i * kLanes, vectors + (i + 1) * kLanes, 0.0f);
    };
    for (int i = 0; i < m_ * kFeatures; ++i) {
      d.pool[i] += total(d_pool, i);
      d.head[i % kFeatures * m_ + i / kFeatures] += total(d_head, i);
    }
    for (int i = 0; i < kHiddenLayers * kSquare; ++i) d.hidden[i] += total(d_hidden, i);
    for (int i = 0; i < n; ++i) {
      if (d.analysis) d.analysis[i] += total(d_analysis, i);
      if (d.synthesis) d.synthesis[i] += total(d_synthesis, i);
    }
  }

 private:
  static constexpr int p = kAdaptivePatch, n = kPatchPixels;

  // What the forward pass leaves for the backward one, for each strip.
  struct Saved {
    float *coefficients, *t, *pooled;
    float* layer(int l) const { return pooled + (l + 1) * kFeatures * kStrip; }
  };

  // Where one vector of the strip lies.
  struct Place {
    int64_t crop, patch, rows[p], cols[p];
    bool row_inside[p], col_inside[p];  // false where the pixel is a reflection
  };

  // Strips in a grid: entry (i, k) is at first + i · across + k · along.
  struct Operand {
    const float* first;
    int across, along;
  };

  static INLINE void add(float* to, Vec value) { store(to, load(to) + value); }
  static INLINE Vec share(Vec t, Vec energy) { return 1.0f / (1.0f + t * t + kOwnShare * energy); }

  INLINE float* of_crop(float* table, int row, int lane) const {
    return table + row * a_.batch + places_[lane / kLanes].crop;
  }

  Saved saved(int64_t strip) const {
    float* first = a_.saved + strip * saved_rows_ * kStrip;
    return {first, first + m_ * kStrip, first + 2 * m_ * kStrip};
  }

  // A vector past the end repeats the last one, and has no pixel inside.
  Saved start(int64_t strip) {
    const int64_t groups = a_.batch / kLanes;
    for (int v = 0; v < kVectors; ++v) {
      const int64_t wanted = strip * kVectors + v, index = std::min(wanted, vectors_ - 1);
      const int64_t patch = index / groups;
      Place& place = places_[v];
      place.crop = index % groups * kLanes;
      place.patch = patch * a_.batch + place.crop;
      for (int i = 0; i < p; ++i) {
        const int64_t y = patch / a_.patch_cols * kSeparableStride + i;
        const int64_t x = patch % a_.patch_cols * kSeparableStride + i;
        place.rows[i] = a_.rows[y] * a_.width * a_.batch + place.crop;
        place.cols[i] = a_.cols[x] * a_.batch;
        place.row_inside[i] = wanted == index && a_.rows[y] == y - a_.top;
        place.col_inside[i] = a_.cols[x] == x - a_.left;
      }
    }
    return saved(strip);
  }

  template <class Visit>
  INLINE void each_pixel(int channel, bool inside_only, Visit visit) const {
    const int64_t plane = channel * a_.height * a_.width * a_.batch;
    for (int y = 0; y < p; ++y)
      for (int v = 0; v < kVectors; ++v) {
        const Place& place = places_[v];
        UNROLL for (int x = 0; x < p; ++x)
            visit(plane + place.rows[y] + place.cols[x], (y * p + x) * kStrip + v * kLanes,
                  !inside_only || (place.row_inside[y] && place.col_inside[x]));
      }
  }

  void gather(const float* image, int channel, bool inside_only, float* patch) const {
    each_pixel(channel, inside_only, [&](int64_t pixel, int i, bool counts) {
      store(patch + i, counts ? load(image + pixel) : Vec{});
    });
  }

  void scatter(const float* patch, int channel, bool inside_only, float* image) const {
    each_pixel(channel, inside_only, [&](int64_t pixel, int i, bool counts) {
      if (counts) add(image + pixel, load(patch + i));
    });
  }

  // to[y][o] = Σ_i from[y][i] · matrix[i][o]
  static void along_rows(const float* matrix, const float* from, float* to) {
    for (int y = 0; y < p * p * kStrip; y += p * kStrip)
      product(matrix, p, p, p, Strips{from + y}, StoreStrips{to + y});
  }

  // to[o][x] = Σ_i from[i][x] · matrix[i][o]
  static void along_columns(const float* matrix, const float* from, float* to) {
    for (int x = 0; x < p * kStrip; x += kStrip)
      product(matrix, p, p, p, Strips{from + x, p * kStrip}, StoreStrips{to + x, p * kStrip});
  }

  // The gradient of Σ spectrum ⊙ (basis · patch_ · basisᵀ), given half_ = patch_ · basisᵀ and
  // mixed = basisᵀ · spectrum.
  void basis_gradient(const float* spectrum, const float* mixed, float* into) {
    outer({spectrum, p * kStrip, kStrip}, p, {half_, p * kStrip, kStrip}, p, p, into);
    outer({mixed, kStrip, p * kStrip}, p, {patch_, kStrip, p * kStrip}, p, p, into);
  }

  template <int Rows>
  static INLINE void outer_block(Operand left, Operand right, int cols, int count, float* into) {
    Vec sum[Rows][4] = {};
    for (int k = 0; k < count; ++k)
      EACH_VECTOR(lane) {
        Vec factor[Rows];
        UNROLL for (int i = 0; i < Rows; ++i) factor[i] =
            load(left.first + i * left.across + k * left.along + lane);
        UNROLL for (int j = 0; j < 4; ++j) {
          const Vec value = load(right.first + j * right.across + k * right.along + lane);
          UNROLL for (int i = 0; i < Rows; ++i) sum[i][j] += factor[i] * value;
        }
      }
    UNROLL for (int i = 0; i < Rows; ++i) {
      UNROLL for (int j = 0; j < 4; ++j) add(into + (i * cols + j) * kLanes, sum[i][j]);
    }
  }

  // into[i][j] += Σ_k left(i, k) · right(j, k), a vector for each entry.
  static void outer(Operand left, int rows, Operand right, int cols, int count, float* into) {
    for (int i = 0, step; i < rows; i += step) {
      step = rows - i == 2 || rows - i == 4 ? 2 : 3;
      for (int j = 0; j < cols; j += 4) {
        const Operand l{left.first + i * left.across, left.across, left.along};
        const Operand r{right.first + j * right.across, right.across, right.along};
        float* block = into + (i * cols + j) * kLanes;
        step == 2 ? outer_block<2>(l, r, cols, count, block)
                  : outer_block<3>(l, r, cols, count, block);
      }
    }
  }

  void energies(const Saved& s, float* energy) const {
    EACH_VECTOR(lane) {
      const Vec of_patch = load(w_.patch_precision + places_[lane / kLanes].patch);
      for (int j = 0; j < m_; ++j) {
        const Vec c = load(s.coefficients + j * kStrip + lane);
        store(energy + j * kStrip + lane,
              c * c * of_patch * load(of_crop(w_.component_precision, j, lane)));
      }
    }
  }

  const FittingArgs& a_;
  const FittingOperands& w_;
  const int channels_, m_;
  const int64_t vectors_;
  const int saved_rows_;
  const Buffer analysis_t_, synthesis_t_;
  Buffer patch_{n * kStrip}, half_{n * kStrip}, spectrum_{n * kStrip};
  Place places_[kVectors];
};

void fitting_pass(const FittingArgs& a, const Pool&) {
  FittingPass pass(a);
  a.gradient.x ? pass.backward() : pass.forward();
}
