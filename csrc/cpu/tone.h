// The correction of tone where noise was clipped. patchpca/retouch/tone.py defines it.

constexpr int kToneRows = 32, kToneCols = 256;  // the cells of a task

// The means of `count` cells, from the sums down their columns.
NOINLINE void means_of_columns(float* __restrict means, const float* __restrict sums, int count) {
  static_assert(kCell == 4);
  for (int x = 0; x < count; ++x)
    means[x] = ((sums[4 * x] + sums[4 * x + 1]) + (sums[4 * x + 2] + sums[4 * x + 3])) / 16;
}

// Finds the shift of each cell of a tile, marching down it with three rows of statistics.
class ToneWorker {
 public:
  ToneWorker(const ToneArgs& a, float* shift)
      : a_(a),
        down_(ceil_div<int>(a.height, kCell)),
        across_(ceil_div<int>(a.width, kCell)),
        shift_(shift) {}

  void operator()(int64_t image, int top, int left) {
    low_ = a_.limits[2 * image], high_ = a_.limits[2 * image + 1];
    if (!(low_ < high_)) return;
    const int bottom = std::min(top + kToneRows, down_), cols = std::min(kToneCols, across_ - left);
    for (int row = top - 1; row <= bottom; ++row) {
      measure(cells(row), image, std::clamp(row, 0, down_ - 1), left, cols);
      for (int x = 0; x < cols && row > top; x += kStrip) {
        float* to = shift_ + (image * 3 * down_ + row - 1) * across_ + left + x;
        shift_strip(to, row - 1, x, std::min(kStrip, cols - x));
      }
    }
  }

 private:
  // The rows of statistics, as in `cell_statistics`, and then the mean square of `kFirst`.
  enum { kAtLow = 0, kAtHigh = 3, kSecond = 6, kThird = 9, kFirst = 12, kMean = 15, kCoarse = 18 };
  static constexpr int kStatistics = 19, kSums = 6, kPitch = kToneCols + 2 * kLanes;

  // Entry 1 of each statistic is the tile's first cell, and entry 0 is the one before it.
  float* cells(int row) const { return cells_ + (row + 1) % 3 * kStatistics * kPitch; }

  NOINLINE void measure(float* to, int64_t image, int row, int left, int cols) {
    const int first = std::max(left - 1, 0), count = std::min(left + cols + 1, across_) - first;
    const int skipped = first - (left - 1);
    for (int c = 0; c < 3; ++c) {
      sum_columns(image * 3 + c, row, first * kCell, count * kCell);
      for (int k = 0; k < kSums; ++k) {
        float* means = to + (3 * k + c) * kPitch + skipped;
        means_of_columns(means, sums_ + k * kCell * kPitch, count);
        if (skipped) means[-1] = means[0];
        means[count] = means[count - 1];
      }
    }
    for (int x = 0; x < cols + 2; x += kLanes) {
      auto mean = GET(c) { return load(to + (kFirst + c) * kPitch + x); };
      store(to + kCoarse * kPitch + x,
            (mean(0) * mean(0) + mean(1) * mean(1) + mean(2) * mean(2)) * (1.0f / 3));
    }
  }

  // The sums down each column of a row of cells. A partial cell is filled out with its edge.
  NOINLINE void sum_columns(int64_t plane, int row, int left, int count) {
    const float *noisy[kCell], *denoised[kCell];
    for (int y = 0; y < kCell; ++y) {
      const int64_t line = plane * a_.height + std::min<int64_t>(row * kCell + y, a_.height - 1);
      noisy[y] = a_.noisy + line * a_.width + left;
      denoised[y] = a_.denoised + line * a_.width + left;
    }
    const int inside = int(a_.width) - left;
    const float low = low_, high = high_, per_range = 1 / (high - low);
    float* const to = sums_;
    for (int x = 0; x < count; x += kLanes) {
      auto read = [&](const float* from) __attribute__((always_inline)) {
        return x + kLanes <= inside ? load(from + x) : past_edge(from, x, inside);
      };
      Vec sums[kSums] = {};
      UNROLL for (int y = 0; y < kCell; ++y) {
        const Vec before = read(noisy[y]), after = read(denoised[y]);
        const Vec removed = (before - after) * per_range, square = removed * removed;
        sums[kAtLow / 3] += before == low ? splat(1) : Vec{};
        sums[kAtHigh / 3] += before == high ? splat(1) : Vec{};
        sums[kSecond / 3] += square;
        sums[kThird / 3] += square * removed;
        sums[kFirst / 3] += removed;
        sums[kMean / 3] += (after - low) * per_range;
      }
      UNROLL for (int k = 0; k < kSums; ++k) store(to + k * kCell * kPitch + x, sums[k]);
    }
  }

  static INLINE Vec past_edge(const float* from, int x, int inside) {
    float lanes[kLanes];
    NO_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] =
        from[std::min(x + lane, inside - 1)];
    return load(lanes);
  }

  // The mean of a statistic over the 3×3 cells around each of these.
  INLINE Vec around(int statistic, int row, int x) const {
    Vec total = {};
    UNROLL for (int y = -1; y <= 1; ++y) {
      const float* from = cells(row + y) + statistic * kPitch + x;
      total += load(from) + load(from + 1) + load(from + 2);
    }
    return total * (1.0f / 9);
  }

  NOINLINE void shift_strip(float* to, int row, int x, int count) {
    Vec scale[kVectors];
    bool clipped = false;
    for (int v = 0; v < kVectors; ++v) {
      Vec total = {};
      for (int k = 0; k < 6; ++k) {
        const Vec share = around(kAtLow + k, row, x + v * kLanes);
        store(inputs_ + (6 + k) * kStrip + v * kLanes, 3.0f * share);
        total += share;
      }
      scale[v] = at_most(30.0f * total, 1);
      clipped |= lane_bits(total > 0.0f) != 0;
    }
    if (!clipped) return;
    for (int v = 0; v < kVectors; ++v)
      scale[v] *= describe(inputs_ + v * kLanes, row, x + v * kLanes) * (high_ - low_);
    dense(first_, a_.first, inputs_, Relu());
    dense(second_, a_.second, first_, Relu());
    dense(first_, a_.last, second_, Identity());
    for (int c = 0; c < 3; ++c) {
      float* strip = first_ + c * kStrip;
      for (int v = 0; v < kVectors; ++v)
        store(strip + v * kLanes, load(strip + v * kLanes) * scale[v]);
      std::copy_n(strip, count, to + int64_t(c) * down_ * across_);
    }
  }

  // Writes the network's other inputs, in the order of `tone_shift`. Returns the overall σ.
  INLINE Vec describe(float* inputs, int row, int x) const {
    auto own = GET(statistic) { return load(cells(row) + statistic * kPitch + x + 1); };
    auto put = PUT(input, value) { store(inputs + input * kStrip, value); };
    Vec sigma[3];
    for (int c = 0; c < 3; ++c) sigma[c] = root(around(kSecond + c, row, x) + 1e-8f);
    const Vec overall = (sigma[0] + sigma[1] + sigma[2]) * (1.0f / 3), per_sigma = 1.0f / overall;
    auto distance = [&](Vec gap) __attribute__((always_inline)) {
      return at_most(logarithm(at_least(gap, 0) * per_sigma + 0.1f), 3) * 0.5f;
    };
    for (int c = 0; c < 3; ++c) {
      const Vec mean = own(kMean + c);
      const Vec skew = around(kThird + c, row, x) / (sigma[c] * sigma[c] * sigma[c]);
      put(c, 3.0f * own(kAtLow + c));
      put(3 + c, 3.0f * own(kAtHigh + c));
      put(12 + c, distance(mean));
      put(15 + c, distance(1.0f - mean));
      put(18 + c, at_least(at_most(skew, 3), -3));
      put(22 + c, sigma[c] * per_sigma - 1.0f);
      put(25 + c, 2.0f * mean - 1.0f);
    }
    put(21, 4.0f * root(around(kCoarse, row, x)) * per_sigma - 1.0f);
    return overall;
  }

  const ToneArgs& a_;
  float low_ = 0, high_ = 0;
  const int down_, across_;
  float* const shift_;
  const Buffer cells_{3 * kStatistics * kPitch}, sums_{kSums * kCell * kPitch, false};
  const Buffer inputs_{a_.first.inputs * kStrip}, first_{a_.first.outputs * kStrip},
      second_{a_.second.outputs * kStrip};
};

NOINLINE void add_within(float* __restrict pixels, const float* __restrict change, int count,
                         float low, float high) {
  for (int x = 0; x < count; ++x) {
    const float pixel = pixels[x], moved = pixel + change[x];
    const float least = pixel < low ? pixel : low, most = pixel > high ? pixel : high;
    const float raised = moved < least ? least : moved;
    pixels[x] = raised > most ? most : raised;
  }
}

void restore_tone(const ToneArgs& a, const Pool& pool) {
  const int64_t down = ceil_div<int64_t>(a.height, kCell);
  const int64_t across = ceil_div<int64_t>(a.width, kCell);
  const int64_t rows = ceil_div<int64_t>(down, kToneRows);
  const int64_t cols = ceil_div<int64_t>(across, kToneCols);
  const Buffer shift(a.batch * 3 * down * across);
  run_workers(pool, a.batch * rows * cols, [&](Tasks& tasks) {
    ToneWorker worker(a, shift);
    for (int64_t task; tasks.take(task);)
      worker(task / cols / rows, task / cols % rows * kToneRows, task % cols * kToneCols);
  });
  run_workers(pool, a.batch * 3 * rows, [&](Tasks& tasks) {
    Enlarger enlarger(Coarse{shift, down, across, kCell});
    for (int64_t task; tasks.take(task);) {
      const int64_t plane = task / rows, top = task % rows * kToneRows * kCell;
      const float low = a.limits[plane / 3 * 2], high = a.limits[plane / 3 * 2 + 1];
      for (int64_t y = top; low < high && y < std::min(top + kToneRows * kCell, a.height); ++y)
        add_within(a.denoised + (plane * a.height + y) * a.width,
                   enlarger.row(plane, y, 0, a.width), a.width, low, high);
    }
  });
}
