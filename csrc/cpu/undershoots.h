// Keeping the total of sparse counts. patchpca/retouch/undershoots.py defines it.

// One channel, in whole cells.
class Undershoots {
 public:
  Undershoots(const UndershootArgs& a, int64_t image, int64_t channel)
      : a_(a),
        x_(pixel<float>(a.x, image, channel, 0, 0)),
        result_(pixel<float>(a.result, image, channel, 0, 0)),
        down_(int(a.x.height / kCell)),
        across_(int(a.x.width / kCell)) {}

  void offset() const {
    const float zero = a_.levels[0], sparse = a_.levels[1];
    const int64_t stride = a_.result.row_stride;
    const Cells counts = around(means(x_, a_.x.row_stride, [=](float v) { return v - zero; }));
    if (std::none_of(counts.begin(), counts.end(), [=](float v) { return v < sparse; })) return;
    auto above = [=](float v) { return v - zero > 0 ? v - zero : 0; };
    const Cells supply = around(means(result_, stride, above));
    Cells owed = means(result_, stride, [=](float v) { return zero - v > 0 ? zero - v : 0; });
    for (size_t i = 0; i < owed.size(); ++i) {
      const float share = owed[i] / supply[i];
      owed[i] = (counts[i] < sparse) & (share <= std::numeric_limits<float>::max()) ? share : 0;
    }
    const Cells given = around(owed);
    for (int row = 0; row < down_; ++row) {
      const int64_t bottom = row + 1 < down_ ? (row + 1) * kCell : a_.x.height;
      for (int col = 0; col < across_; ++col) {
        const float share = std::min(given[int64_t(row) * across_ + col], 1.0f);
        if (share == 0) continue;
        const int64_t right = col + 1 < across_ ? (col + 1) * kCell : a_.x.width;
        for (int64_t y = row * kCell; y < bottom; ++y)
          for (float *at = result_ + y * stride + col * kCell, *end = at + right - col * kCell;
               at < end; ++at)
            *at -= above(*at) * share;
      }
    }
  }

 private:
  using Cells = std::vector<float>;
  static constexpr int kAround = 2, kSide = 2 * kAround + 1;

  template <class Term>
  Cells means(const float* pixels, int64_t stride, Term term) const {
    Cells cells(int64_t(down_) * across_), columns(kCell * across_);
    float* __restrict sums = columns.data();
    for (int64_t row = 0; row < down_; ++row, pixels += kCell * stride) {
      for (int x = 0; x < kCell * across_; ++x) {
        float sum = term(pixels[x]);
        UNROLL for (int y = 1; y < kCell; ++y) sum += term(pixels[y * stride + x]);
        sums[x] = sum;
      }
      means_of_columns(&cells[row * across_], sums, across_);
    }
    return cells;
  }

  // The mean of the cells around each, with the outer ones repeated.
  Cells around(const Cells& cells) const {
    Cells found(cells.size()), padded(across_ + 2 * kAround);
    float* __restrict sums = padded.data() + kAround;
    for (int row = 0; row < down_; ++row) {
      std::fill_n(sums, across_, 0.0f);
      for (int y = row - kAround; y <= row + kAround; ++y) {
        const float* __restrict from = &cells[int64_t(std::clamp(y, 0, down_ - 1)) * across_];
        for (int x = 0; x < across_; ++x) sums[x] += from[x];
      }
      std::fill_n(sums - kAround, kAround, sums[0]);
      std::fill_n(sums + across_, kAround, sums[across_ - 1]);
      float* __restrict to = &found[int64_t(row) * across_];
      for (int x = 0; x < across_; ++x)
        to[x] = std::accumulate(sums + x - kAround, sums + x + kAround + 1, 0.0f) / (kSide * kSide);
    }
    return found;
  }

  const UndershootArgs& a_;
  const float* x_;
  float* result_;
  const int down_, across_;
};

void offset_undershoots(const UndershootArgs& a, const Pool& pool) {
  run_workers(pool, a.x.batch * a.x.channels, [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);)
      Undershoots(a, task / a.x.channels, task % a.x.channels).offset();
  });
}
