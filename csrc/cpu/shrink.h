// The shrink operator: marches a band of patch rows down a tile, with the overlaps summed in cache.
//
// Positions are counted in cells of stride × stride extended pixels; patch (i, j) starts at cell
// (i, j). A band keeps each row as `stride` phases of one pixel per cell, so that the same number
// of neighbouring patches is one contiguous vector. A strip is kLanes patches in kVectors rows.

// The tiles depend on the image's size alone, so the thread count never changes a bit.
struct ShrinkPlan {
  int reach;                                   // cells that a patch covers beyond its first
  int first_row, first_col, end_row, end_col;  // the result's cells
  int tile_rows, tile_cols;

  template <class Rule>
  explicit ShrinkPlan(const ShrinkArgs<Rule>& a)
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

template <class Strip>
class ShrinkWorker {
 public:
  using Args = ShrinkArgs<typename Strip::Rule>;

  ShrinkWorker(const Args& a, const ShrinkPlan& plan)
      : a_(a),
        plan_(plan),
        strip_(a),
        channels_(int(a.in.channels)),
        p_(int(a.patch)),
        s_(int(a.stride)),
        cells_(ceil_div(plan.tile_cols + 2 * plan.reach, 16) * 16),
        line_(s_ * cells_),
        row_pitch_((channels_ + 1) * line_ + 16),
        band_rows_(p_ + (kVectors - 1) * s_),
        columns_(a.in),
        pixels_(int64_t(band_rows_) * row_pitch_),
        sums_(int64_t(band_rows_) * row_pitch_, false),
        lines_(int64_t(channels_ + 2) * line_, false) {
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
    strip_.start_image(image);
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
  struct Patches {
    const float* pixels;
    float* sums;
    const int64_t* offsets;
    int64_t next_row;
    alignas(64) float sigma[kStrip], weight[kStrip];

    INLINE Vec pixel(int i, int lane) const {
      return load(pixels + offsets[i] + lane / kLanes * next_row);
    }
    INLINE void add(int i, int lane, Vec value) const {
      float* at = sums + offsets[i] + lane / kLanes * next_row;
      store(at, load(at) + value);
    }
  };

  void process(int row, int col) {
    Patches patches{pixels_ + col - origin_,
                    sums_ + col - origin_,
                    offsets_.data(),
                    int64_t(s_) * row_pitch_,
                    {},
                    {}};
    const int rows = a_.patch_rows(), cols = a_.patch_cols();
    for (int i = 0; i < kStrip; ++i) {
      const int y = row + i / kLanes, x = col + i % kLanes;
      patches.sigma[i] =
          std::abs(a_.sigma_at(image_, std::min(y, rows - 1), std::min(x, cols - 1)));
      patches.weight[i] = y < rows && x < cols;
    }
    strip_(patches);
    // The weights go in at each patch's first column only; write_row spreads them along the row.
    patches.sums += channels_ * line_;
    for (int y = 0; y < p_; ++y)
      EACH_VECTOR(lane) patches.add(y * p_, lane, load(patches.weight + lane));
  }

  void read_row(int r, int64_t y) {
    const int line = line_, cells = cells_;
    for (int c = 0; c < channels_; ++c) columns_.read(lines_ + c * line, image_, c, y);
    for (int c = 0; c < channels_; ++c) {
      const float* __restrict from = lines_ + c * line;
      if constexpr (Strip::kResidual) from = rotate(lines_, a_.rule.mix + c * channels_, 1);
      float* __restrict to = pixels_ + int64_t(r) * row_pitch_ + c * line;
      with_constant(s_, [&](auto s) __attribute__((always_inline)) {
        _Pragma("GCC ivdep") for (int cell = 0; cell < cells; ++cell) for (int phase = 0; phase < s;
                                                                           ++phase)
            to[phase * cells + cell] = from[cell * s + phase];
      });
    }
  }

  // Σ_c factors[c · step] · lines[c], in a spare line.
  float* rotate(const float* lines, const float* factors, int step) {
    float* to = lines_ + channels_ * line_;
    const int line = line_;
    with_constant(channels_, [&](auto channels) __attribute__((always_inline)) {
      for (int x = 0; x < line; x += kLanes) {
        Vec sum{};
        for (int c = 0; c < channels; ++c) sum += factors[c * step] * load(lines + c * line + x);
        store(to + x, sum);
      }
    });
    return to;
  }

  void write_row(int r, int64_t y, int left, int right) {
    if (y < a_.top || y >= a_.top + a_.out.height) return;
    const int line = line_, cells = cells_;
    float* sums = sums_ + int64_t(r) * row_pitch_;
    const float* weights = sums + channels_ * line;
    float* __restrict spare = lines_ + (channels_ + 1) * line;
    for (int phase = 0; phase < s_; ++phase) {
      float* total = spare + phase * cells;
      std::copy_n(weights, cells, total);
      for (int back = 1; phase + back * s_ < p_; ++back)
        for (int cell = back; cell < cells; ++cell) total[cell] += weights[cell - back];
    }
    for (int x = 0; x < line; x += kLanes) {
      const Vec total = load(spare + x);
      for (int c = 0; c < channels_; ++c)
        store(sums + c * line + x, load(sums + c * line + x) / total);
    }

    const int64_t start = std::max(int64_t(left) * s_, a_.left);
    const int count = int(std::min(int64_t(right) * s_, a_.left + a_.out.width) - start);
    const int skip = int(start - int64_t(origin_) * s_);
    for (int c = 0; c < channels_; ++c) {
      const float* __restrict from = sums + c * line;
      if constexpr (Strip::kResidual) from = rotate(sums, a_.rule.mix + c, channels_);
      with_constant(s_, [&](auto s) __attribute__((always_inline)) {
        _Pragma("GCC ivdep") for (int cell = 0; cell < cells; ++cell) for (int phase = 0; phase < s;
                                                                           ++phase)
            spare[cell * s + phase] = from[phase * cells + cell];
      });
      float* __restrict out =
          a_.out.data + ((image_ * channels_ + c) * a_.out.height + y - a_.top) * a_.out.width +
          start - a_.left;
      if constexpr (Strip::kResidual) {
        const float* __restrict noisy = lines_;
        columns_.read(lines_, image_, c, y);
        for (int x = 0; x < count; ++x) out[x] = noisy[skip + x] - spare[skip + x];
      } else {
        std::copy_n(spare + skip, count, out);
      }
    }
  }

  const Args& a_;
  const ShrinkPlan& plan_;
  Strip strip_;
  const int channels_, p_, s_, cells_, line_, row_pitch_, band_rows_;
  Columns columns_;
  Buffer pixels_, sums_, lines_;
  std::vector<int64_t> offsets_;  // of each number of a patch, in `pixels_` and `sums_`
  int64_t image_ = 0;
  int origin_ = 0;  // the band's first cell
};

template <class Strip>
void shrink(const ShrinkArgs<typename Strip::Rule>& a, const Pool& pool) {
  const ShrinkPlan plan(a);
  const int64_t down = ceil_div(plan.end_row - plan.first_row, plan.tile_rows);
  const int64_t across = ceil_div(plan.end_col - plan.first_col, plan.tile_cols);
  run_workers(pool, a.in.batch * down * across, [&](Tasks& tasks) {
    ShrinkWorker<Strip> worker(a, plan);
    for (int64_t task; tasks.take(task);) {
      worker.run(task / (down * across), plan.first_row + int(task % down) * plan.tile_rows,
                 plan.first_col + int(task / down % across) * plan.tile_cols);
    }
  });
}
