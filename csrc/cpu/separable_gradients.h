// The gradients of `shrink` with the separable rule, which is run again strip by strip.
//
// The loss changes by Σ g · noise, where g is the gradient of the result, mixed by −unmixᵀ and
// analysed in the synthesis basis. So the image and that gradient are both a `Projection`.
//
// No sum depends on which thread takes a share, so the thread count never changes a bit.

// Σ left[i] · right[f] over many strips, for kFeatures of `right`. Lanes are summed last.
class OuterProduct {
 public:
  static constexpr int kRows = kVectors == 4 ? 4 : 3;  // `left` is read to a multiple of this

  explicit OuterProduct(int rows)
      : rows_(ceil_div(rows, kRows) * kRows), sums_(int64_t(rows_) * kFeatures * kLanes) {}

  // Adds `count` strips, which lie `pitch` apart.
  NOINLINE void add_strips(const float* left, const float* right, int count, int64_t pitch) {
    for (int i = 0; i < rows_; i += kRows) {
      for (int f = 0; f < kFeatures; f += kCols) {
        Vec sum[kRows][kCols] = {};
        for (int64_t at = 0; at < count * pitch; at += pitch) {
          NO_UNROLL for (int lane = 0; lane < kStrip; lane += kLanes) {
            Vec factor[kRows];
            UNROLL for (int r = 0; r < kRows; ++r) factor[r] =
                load(left + at + (i + r) * kStrip + lane);
            UNROLL for (int c = 0; c < kCols; ++c) {
              const Vec value = load(right + at + (f + c) * kStrip + lane);
              UNROLL for (int r = 0; r < kRows; ++r) sum[r][c] += factor[r] * value;
            }
          }
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          UNROLL for (int c = 0; c < kCols; ++c) add(entry(i + r, f + c), sum[r][c]);
        }
      }
    }
  }

  float operator()(int i, int f) const { return lane_sum(entry(i, f)); }

 private:
  static constexpr int kCols = 4;
  INLINE float* entry(int i, int f) const { return sums_ + (int64_t(i) * kFeatures + f) * kLanes; }

  const int rows_;
  Buffer sums_;
};

// Computes one share of the tiles.
class GradientWorker {
 public:
  explicit GradientWorker(const GradientArgs& a)
      : a_(a),
        channels_(int(a.in.channels)),
        m_(channels_ * kPatchPixels),
        learns_(a.of_pool),
        image_(a, a.in, a.rule.analysis, {true, bool(a.of_analysis)}, true),
        grad_(a, a.grad, a.rule.synthesis, {bool(a.of_unmix), bool(a.of_synthesis)}, false),
        finder_(a.rule, channels_, kSide, !learns_ || a.sums_ties),
        groups_(finder_.groups()),
        record_pitch_(Record(nullptr, groups_).size),
        pool_t_(transposed(finder_.pool(), groups_, kFeatures)),
        head_t_(transposed(finder_.head(), kFeatures, groups_)),
        records_((learns_ ? kRecords : 1) * record_pitch_),
        of_coefficients_(int64_t(m_) * kStrip),
        of_totals_(int64_t(m_) * kStrip, false),
        sigmas_(PatchTile::cells(a)),
        of_sigmas_(PatchTile::cells(a)),
        counted_(PatchTile::cells(a)),
        of_profile_(m_ * kLanes),
        of_head_bias_(m_ * kLanes),
        of_pool_(learns_ * groups_),
        of_head_(learns_ * groups_) {
    for (int layer = 0; layer < kHiddenLayers; ++layer) {
      hidden_t_.push_back(transposed(a.rule.hidden + layer * kSquare, kFeatures, kFeatures));
      of_hidden_.emplace_back(learns_ * kFeatures);
    }
  }

  // Leaves the tile's part of the gradient in the extended image in `to`, as (C, lines, line).
  void run(int64_t index, float* to) {
    const PatchTile tile(a_, index);
    const int64_t square = int64_t(channels_) * channels_;
    const float* mix = a_.rule.mix + tile.image * a_.rule.mix_stride;
    const float* unmix = a_.rule.unmix + tile.image * a_.rule.unmix_stride;
    const Buffer back = transposed(unmix, channels_, channels_);
    std::transform(&back[0], back + square, &back[0], std::negate());
    image_.read(tile, mix);
    grad_.read(tile, back);
    finder_.start_image(tile.image);

    std::fill_n(&counted_[0], PatchTile::cells(a_), 0.0f);
    each_patch(tile, [&](int i, int row, int col) {
      sigmas_[i] = a_.sigma_at(tile.image, row, col), counted_[i] = 1;
    });
    for (int first = 0; first < tile.rows * tile.pitch(); first += kStrip) strip(first);
    each_patch(tile, [&](int i, int row, int col) {
      a_.of_sigma[(tile.image * a_.patch_rows() + row) * a_.patch_cols() + col] = of_sigmas_[i];
    });
    finish_pixels(tile, transposed(mix, channels_, channels_), index * square, to);
    if (learns_) finish_image_weights(tile.image, index);
  }

  void finish(int64_t share) {
    if (a_.of_analysis) {
      image_.finish_basis(a_.of_analysis + share * kSide * kCell);
      grad_.finish_basis(a_.of_synthesis + share * kSide * kCell);
    }
    if (!learns_) return;
    add_records();
    const int64_t first = share * m_;
    for (int g = 0; g < groups_; ++g) {
      for (int f = 0; f < kFeatures; ++f) {
        a_.of_pool[(first + finder_.leader(g)) * kFeatures + f] = of_pool_(g, f);
        a_.of_head[first * kFeatures + f * m_ + finder_.leader(g)] = of_head_(g, f);
      }
    }
    for (int i = 0; i < kHiddenLayers * kSquare; ++i)
      a_.of_hidden[share * kHiddenLayers * kSquare + i] =
          of_hidden_[i / kSquare](i % kSquare / kFeatures, i % kFeatures);
    for (int i = 0; i < m_; ++i)
      a_.of_head_bias[first + finder_.in_rule(i)] = lane_sum(of_head_bias_ + i * kLanes);
  }

 private:
  static constexpr int kSquare = kFeatures * kFeatures;
  static constexpr int kRecords = 256 / kStrip;  // strips whose outer products are taken together

  // The factors of one strip's outer products, among all that its network computes.
  struct Record {
    Activations values;
    float *of_scores, *of_sums[kHiddenLayers], *of_pooled;
    int64_t size = 0;

    Record(float* first, int groups) {
      auto take = [&](int rows) {
        size += rows * kStrip;
        return first ? first + size - rows * kStrip : nullptr;
      };
      take(1);
      values.energies = take(groups), values.scores = take(groups), of_scores = take(groups);
      for (float*& layer : values.layers) layer = take(kFeatures);
      for (float*& sums : of_sums) sums = take(kFeatures);
      values.pooled = take(kFeatures), of_pooled = take(kFeatures);
    }
  };

  template <class Visit>
  INLINE void each_patch(const PatchTile& tile, Visit visit) const {
    for (int row = 0; row < tile.rows; ++row)
      for (int col = 0; col < tile.cols; ++col)
        visit(row * tile.pitch() + col, tile.top + row, tile.left + col);
  }

  // Where one vector of one channel lies in a strip's worth of coefficients.
  static INLINE int64_t place(int c, int lane) {
    return (int64_t(c) * kStrip + lane) * kPatchPixels;
  }

  void strip(int first) {
    const Record record(records_ + recorded_ * record_pitch_, groups_);
    finder_.now = record.values;
    analyse(first);
    finder_.think([] {});
    to_scores(first, record);
    through_network(record);
    to_coefficients(first, record.values.scores);
    if (learns_ && ++recorded_ == kRecords) add_records();
  }

  NOINLINE void analyse(int first) {
    NO_UNROLL for (int lane = 0; lane < kStrip; lane += kLanes) {
      const Bits counts = load(counted_ + first + lane) != 0;
      finder_.start(lane, counts ? magnitude(load(sigmas_ + first + lane)) : splat(1));
      for (int c = 0; c < channels_; ++c) {
        const auto channel = finder_.channel(c, lane);
        image_.analyse(
            c, first + lane, PUT(j, value) { channel.put(j, counts ? value : Vec{}); });
      }
    }
  }

  // A coefficient's noise is itself over a total, 1 + t² + z²/64. This finds the gradients in both.
  NOINLINE void to_scores(int first, const Record& record) {
    std::fill_n(record.of_scores, groups_ * kStrip, 0.0f);
    alignas(64) float noise[kPatchPixels * kLanes];
    store(noise, Vec{});
    NO_UNROLL for (int lane = 0; lane < kStrip; lane += kLanes) {
      const Bits counts = load(counted_ + first + lane) != 0;
      for (int c = 0; c < channels_; ++c) {
        const auto channel = finder_.channel(c, lane);
        float *of_coefficients = of_coefficients_ + place(c, lane),
              *of_totals = of_totals_ + place(c, lane), *of_scores = record.of_scores + lane,
              *of_bias = of_head_bias_ + c * kPatchPixels * kLanes;
        grad_.analyse(
            c, first + lane, PUT(j, g) {
              const Vec share = channel.share(j, splat(1)), direct = counts ? g * share : Vec{};
              const Vec removed = channel.coefficient(j) * share, of_total = -direct * removed;
              const Vec of_t = 2.0f * channel.t(j) * of_total;
              store(noise + j * kLanes, removed);
              store(of_coefficients + j * kLanes, direct);
              store(of_totals + j * kLanes, of_total);
              add(of_scores + channel.terms[j].group, of_t);
              add(of_bias + j * kLanes, of_t);
            });
        grad_.pull_back(c, first + lane, noise);
      }
    }
  }

  // Replaces the scores by the gradient in the groups' energies.
  NOINLINE void through_network(const Record& record) {
    const Activations values = record.values;
    float* of_features = record.of_pooled;
    product(head_t_, kFeatures, kFeatures, groups_, Strips{record.of_scores},
            StoreStrips{of_features});
    for (int layer = kHiddenLayers - 1; layer >= 0; --layer) {
      const float *before = values.layers[layer], *after = values.layers[layer + 1];
      float *of_sums = record.of_sums[layer],
            *of_bias = of_hidden_bias_ + layer * kFeatures * kLanes;
      for (int i = 0; i < kFeatures * kStrip; i += kLanes) {
        const Vec passed = load(after + i) > load(before + i) ? load(of_features + i) : Vec{};
        store(of_sums + i, passed);
        add(of_bias + i / kStrip * kLanes, passed);
      }
      product(
          hidden_t_[layer], kFeatures, kFeatures, kFeatures, Strips{of_sums},
          FINISH(f, lane, sum) { add(of_features + f * kStrip + lane, sum); });
    }
    for (int i = 0; i < kFeatures * kStrip; i += kLanes)
      store(record.of_pooled + i, load(of_features + i) / load(values.pooled + i));
    product(pool_t_, groups_, groups_, kFeatures, Strips{record.of_pooled},
            StoreStrips{values.scores});
  }

  // z = coefficient / (σ · profile), so z times the gradient in z gives the gradients in those two.
  NOINLINE void to_coefficients(int first, const float* of_energies) {
    NO_UNROLL for (int lane = 0; lane < kStrip; lane += kLanes) {
      Vec of_scale{};
      for (int c = 0; c < channels_; ++c) {
        const auto channel = finder_.channel(c, lane);
        float *of_coefficients = of_coefficients_ + place(c, lane),
              *of_totals = of_totals_ + place(c, lane),
              *of_profile = of_profile_ + c * kPatchPixels * kLanes;
        for (int j = 1; j < kPatchPixels; ++j) {
          const Vec unlimited = channel.scaled(j, channel.coefficient(j));
          const Vec z = unlimited * unlimited < channel.limit ? unlimited : Vec{};
          const Vec of_energy = load(of_energies + channel.terms[j].group + lane) +
                                kOwnShare * load(of_totals + j * kLanes);
          const Vec of_z = 2.0f * z * of_energy;
          add(of_coefficients + j * kLanes, channel.scaled(j, of_z));
          add(of_profile + j * kLanes, of_z * z);
          of_scale += of_z * z;
        }
        image_.pull_back(c, first + lane, of_coefficients);
      }
      const Vec sigma = load(sigmas_ + first + lane);
      store(of_sigmas_ + first + lane,
            magnitude(sigma) < kSmallestNoise ? Vec{} : -of_scale / sigma);
    }
  }

  void add_records() {
    const Record first(records_, groups_);
    auto sum = [&](OuterProduct& into, const float* left, const float* right) {
      into.add_strips(left, right, recorded_, record_pitch_);
    };
    sum(of_pool_, first.values.energies, first.of_pooled);
    sum(of_head_, first.of_scores, first.values.layers[kHiddenLayers]);
    for (int layer = 0; layer < kHiddenLayers; ++layer)
      sum(of_hidden_[layer], first.values.layers[layer], first.of_sums[layer]);
    recorded_ = 0;
  }

  // The result is the image less its noise, so the result's gradient is added. A tile's last cells
  // are the first of the next, and those of the last tile lie outside the result.
  NOINLINE void finish_pixels(const PatchTile& tile, const float* mix_t, int64_t colours,
                              float* to) {
    const int line = PatchTile::line(a_), width = kCell * tile.pitch();
    const int64_t plane = int64_t(line) * PatchTile::lines(a_);
    Buffer of_back(a_.of_mix ? int64_t(channels_) * channels_ : 0);
    for (int y = 0; y < kCell * (tile.rows + 1); ++y, to += line) {
      if (a_.of_mix) grad_.finish_row(y, of_back);
      const float* mixed = image_.finish_row(y, a_.of_mix ? a_.of_mix + colours : nullptr);
      const float* direct = y < kCell * tile.rows ? grad_.row(y) : nullptr;
      for (int c = 0; c < channels_; ++c) {
        float* __restrict row = to + c * plane;
        mix_lines(row, mix_t + c * channels_, mixed, channels_, line, width);
        for (int x = 0; direct && x < width - kCell; ++x) row[x] += direct[c * line + x];
      }
    }
    for (int i = 0; a_.of_mix && i < channels_ * channels_; ++i)
      a_.of_unmix[colours + i] = -of_back[i % channels_ * channels_ + i / channels_];
  }

  void finish_image_weights(int64_t image, int64_t index) {
    const float* profile = a_.rule.profile + image * a_.rule.profile_stride;
    auto take = [](float* vector) {
      const float sum = lane_sum(vector);
      store(vector, Vec{});
      return sum;
    };
    for (int i = 0; i < m_; ++i) {
      const int j = finder_.in_rule(i);
      const float of_scale = take(of_profile_ + i * kLanes);
      a_.of_profile[index * m_ + j] = profile[j] < kSmallestNoise ? 0 : -of_scale / profile[j];
    }
    for (int i = 0; i < kHiddenLayers * kFeatures; ++i)
      a_.of_hidden_bias[index * kHiddenLayers * kFeatures + i] = take(of_hidden_bias_ + i * kLanes);
  }

  const GradientArgs& a_;
  const int channels_, m_;
  const bool learns_;
  Projection image_, grad_;
  NoiseFinder<kPatchPixels> finder_;
  const int groups_;
  const int64_t record_pitch_;
  const Buffer pool_t_, head_t_;
  std::vector<Buffer> hidden_t_;
  Buffer records_, of_coefficients_, of_totals_, sigmas_, of_sigmas_, counted_;
  Buffer of_profile_, of_head_bias_, of_hidden_bias_{kHiddenLayers * kFeatures * kLanes};
  OuterProduct of_pool_, of_head_;
  std::vector<OuterProduct> of_hidden_;
  int recorded_ = 0;
};

// The adjoint of reading the extended image: adds one channel of a tile to the pixels that it
// shows.
void fold_tile(const GradientArgs& a, const PatchTile& tile, const float* from, float* plane) {
  const int32_t *rows = a.in.rows + int64_t(tile.top) * kCell,
                *cols = a.in.cols + int64_t(tile.left) * kCell;
  const int64_t height = a.in.height, width = a.in.width;
  for (int y = 0, line = PatchTile::line(a); y < kCell * (tile.rows + 1); ++y, from += line) {
    if (rows[y] < 0 || rows[y] >= height) continue;
    float* to = plane + rows[y] * width;
    for (int x = 0, count = kCell * tile.pitch(); x < count; ++x)
      if (cols[x] >= 0 && cols[x] < width) to[cols[x]] += from[x];
  }
}

void separable_gradients(const GradientArgs& a, const Pool& pool) {
  const int64_t each = a.down * a.across, tiles = a.in.batch * each, channels = a.in.channels;
  const int64_t part = int64_t(PatchTile::lines(a)) * PatchTile::line(a);
  const Buffer parts(tiles * channels * part, false);
  run_workers(pool, a.shares, [&](Tasks& tasks) {
    for (int64_t share; tasks.take(share);) {
      GradientWorker worker(a);
      for (int64_t tile = tiles * share / a.shares; tile < tiles * (share + 1) / a.shares; ++tile)
        worker.run(tile, parts + tile * channels * part);
      worker.finish(share);
    }
  });
  run_workers(pool, a.in.batch * channels, [&](Tasks& tasks) {
    for (int64_t plane; tasks.take(plane);) {
      float* to = a.out.data + plane * a.in.height * a.in.width;
      std::fill_n(to, a.in.height * a.in.width, 0.0f);
      for (int64_t i = 0, tile = plane / channels * each; i < each; ++i, ++tile)
        fold_tile(a, PatchTile(a, tile), parts + (tile * channels + plane % channels) * part, to);
    }
  });
}
