// The fixed rule: marches a band of patch rows down a tile, with the overlaps summed in cache.
//
// Positions are counted in cells of stride × stride extended pixels; patch (i, j) starts at cell
// (i, j). A band keeps each row as `stride` phases of one pixel per cell, so that the same number
// of neighbouring patches is one contiguous vector. A strip is kLanes patches in kVectors rows.

// The tiles depend on the image's size alone, so the thread count never changes a bit.
struct ShrinkPlan {
  int reach;                                   // cells that a patch covers beyond its first
  int first_row, first_col, end_row, end_col;  // the result's cells
  int tile_rows, tile_cols;

  explicit ShrinkPlan(const ShrinkArgs<FixedRule>& a)
      : reach(int((a.patch - 1) / a.stride)),
        first_row(int(a.top / a.stride)),
        first_col(int(a.left / a.stride)),
        end_row(int(ceil_div(a.top + a.out.height, a.stride))),
        end_col(int(ceil_div(a.left + a.out.width, a.stride))) {
    auto even_tile = [&](int cells, int longest, int multiple) {
      return ceil_div(ceil_div(cells, ceil_div(cells, longest)) + reach, multiple) * multiple -
             reach;
    };
    tile_rows = even_tile(end_row - first_row, 20 * (reach + 1), kVectors);
    tile_cols = even_tile(end_col - first_col, 144 + 8 * reach, kLanes);
  }
};

class ShrinkWorker {
 public:
  ShrinkWorker(const ShrinkArgs<FixedRule>& a, const ShrinkPlan& plan)
      : a_(a),
        plan_(plan),
        channels_(int(a.in.channels)),
        p_(int(a.patch)),
        s_(int(a.stride)),
        d_(channels_ * p_ * p_),
        m_(int(a.rule.components)),
        cells_(ceil_div(plan.tile_cols + 2 * plan.reach, 16) * 16),
        line_(s_ * cells_),
        row_pitch_(channels_ * line_ + 16),
        band_rows_(p_ + (kVectors - 1) * s_),
        columns_(a.in),
        pixels_(int64_t(band_rows_) * row_pitch_),
        sums_(int64_t(band_rows_) * row_pitch_, false),
        spare_(line_, false),
        covering_(line_, false),
        back_(transposed(a.rule.basis, d_, m_)),
        centred_(int64_t(d_) * kStrip, false),
        shrunk_(int64_t(m_) * kStrip, false) {
    for (int c = 0; c < channels_; ++c)
      for (int y = 0; y < p_; ++y)
        for (int x = 0; x < p_; ++x)
          offsets_.push_back(int64_t(y) * row_pitch_ + c * line_ + x % s_ * cells_ + x / s_);
  }

  void run(int64_t image, int top, int left) {
    const int bottom = std::min(top + plan_.tile_rows, plan_.end_row);
    const int right = std::min(left + plan_.tile_cols, plan_.end_col);
    const int first_row = std::max(top - plan_.reach, 0);
    const int step = kVectors * s_, kept = band_rows_ - step;
    image_ = image;
    origin_ = std::max(left - plan_.reach, 0);
    for (int x = 0; x < line_; ++x)
      covering_[x] = float(covering(origin_ * s_ + x, a_.patch_cols()));
    columns_.start_at(int64_t(origin_) * s_, line_);
    std::fill_n(&sums_[0], int64_t(band_rows_) * row_pitch_, 0.0f);

    for (int row = first_row; row < bottom; row += kVectors) {
      const int64_t y = int64_t(row) * s_;
      for (int r = row == first_row ? 0 : kept; r < band_rows_; ++r) read_row(r, y + r);
      for (int col = origin_; col < right; col += kLanes) process(row, col);
      for (int r = 0; r < step; ++r)
        if (y + r >= int64_t(top) * s_ && y + r < int64_t(bottom) * s_)
          write_row(r, y + r, left, right);
      const int64_t moved = int64_t(kept) * row_pitch_, dropped = int64_t(step) * row_pitch_;
      std::memmove(pixels_, pixels_ + dropped, moved * sizeof(float));
      std::memmove(sums_, sums_ + dropped, moved * sizeof(float));
      std::memset(sums_ + moved, 0, dropped * sizeof(float));
    }
  }

 private:
  // How many of an axis's `count` patches reach this extended pixel.
  int covering(int at, int count) const {
    return std::min(at / s_, count - 1) - a_.first_patch(at) + 1;
  }

  // Lane i of every vector belongs to patch i of the strip.
  void process(int row, int col) {
    alignas(64) float sigmas[kStrip], exists[kStrip];
    const int rows = a_.patch_rows(), cols = a_.patch_cols();
    for (int i = 0; i < kStrip; ++i) {
      const int y = row + i / kLanes, x = col + i % kLanes;
      sigmas[i] = std::abs(a_.sigma_at(image_, std::min(y, rows - 1), std::min(x, cols - 1)));
      exists[i] = y < rows && x < cols;
    }
    const FixedRule rule = a_.rule;
    const int64_t *offsets = offsets_.data(), next_row = int64_t(s_) * row_pitch_;
    float *pixels = pixels_ + col - origin_, *sums = sums_ + col - origin_;
    float *centred = centred_, *shrunk = shrunk_;
    for (int i = 0; i < d_; ++i)
      EACH_VECTOR(lane)
        store(centred + i * kStrip + lane,
              load(pixels + offsets[i] + lane / kLanes * next_row) - rule.mean[i]);
    product(
        rule.basis, m_, m_, d_, Strips{centred}, FINISH(j, lane, coefficient) {
          const Vec sigma = load(sigmas + lane), eigenvalue = splat(rule.eigenvalues[j]);
          const Vec total = eigenvalue + sigma * sigma;
          const Vec gain =
              sigma == 0.0f ? splat(1) : eigenvalue / (total == 0.0f ? splat(1) : total);
          store(shrunk + j * kStrip + lane, gain * coefficient);
        });
    product(
        back_, d_, d_, m_, Strips{shrunk}, FINISH(i, lane, value) {
          float* at = sums + offsets[i] + lane / kLanes * next_row;
          store(at, load(at) + (value + rule.mean[i]) * load(exists + lane));
        });
  }

  void read_row(int r, int64_t y) {
    const int cells = cells_;
    for (int c = 0; c < channels_; ++c) {
      columns_.read(spare_, image_, c, y);
      const float* __restrict from = spare_;
      float* __restrict to = pixels_ + int64_t(r) * row_pitch_ + c * line_;
      with_constant(
          s_, [&](auto s) __attribute__((always_inline)) {
            INDEPENDENT for (int cell = 0; cell < cells; ++cell) {
              for (int phase = 0; phase < s; ++phase)
                to[phase * cells + cell] = from[cell * s + phase];
            }
          });
    }
  }

  void write_row(int r, int64_t y, int left, int right) {
    if (y < a_.top || y >= a_.top + a_.out.height) return;
    const int64_t start = std::max(int64_t(left) * s_, a_.left);
    const int count = int(std::min(int64_t(right) * s_, a_.left + a_.out.width) - start);
    const int cells = cells_, skip = int(start - int64_t(origin_) * s_);
    const float down = float(covering(int(y), a_.patch_rows()));
    const float* __restrict across = covering_ + skip;
    float* __restrict spare = spare_;
    for (int c = 0; c < channels_; ++c) {
      const float* __restrict from = sums_ + int64_t(r) * row_pitch_ + c * line_;
      with_constant(
          s_, [&](auto s) __attribute__((always_inline)) {
            INDEPENDENT for (int cell = 0; cell < cells; ++cell) {
              for (int phase = 0; phase < s; ++phase)
                spare[cell * s + phase] = from[phase * cells + cell];
            }
          });
      float* __restrict out =
          a_.out.data + ((image_ * channels_ + c) * a_.out.height + y - a_.top) * a_.out.width +
          start - a_.left;
      for (int x = 0; x < count; ++x) out[x] = spare[skip + x] / (down * across[x]);
    }
  }

  const ShrinkArgs<FixedRule>& a_;
  const ShrinkPlan& plan_;
  const int channels_, p_, s_, d_, m_, cells_, line_, row_pitch_, band_rows_;
  Columns columns_;
  Buffer pixels_, sums_, spare_, covering_, back_, centred_, shrunk_;
  std::vector<int64_t> offsets_;  // of each number of a patch, in `pixels_` and `sums_`
  int64_t image_ = 0;
  int origin_ = 0;  // the band's first cell
};

void shrink_fixed(const ShrinkArgs<FixedRule>& a, const Pool& pool) {
  const ShrinkPlan plan(a);
  const int64_t down = ceil_div(plan.end_row - plan.first_row, plan.tile_rows);
  const int64_t across = ceil_div(plan.end_col - plan.first_col, plan.tile_cols);
  run_workers(pool, a.in.batch * down * across, [&](Tasks& tasks) {
    ShrinkWorker worker(a, plan);
    for (int64_t task; tasks.take(task);) {
      worker.run(task / (down * across), plan.first_row + int(task % down) * plan.tile_rows,
                 plan.first_col + int(task / down % across) * plan.tile_cols);
    }
  });
}
