// Weighted sums of warped frames. patchpca/stacks/blending.py defines them.

constexpr int kBlendRows = 8 * kCell, kBlendCols = 1024;  // the pixels of a task

// The weights of the four pixels around a place that lies `t` past the second of them.
INLINE void cubic_weights(Vec t, Vec (&weights)[4]) {
  const Vec rest = 1.0f - t, both = -0.75f * t * rest;
  weights[0] = both * rest, weights[3] = both * t;
  weights[1] = (1.25f * t - 2.25f) * t * t + 1.0f;
  weights[2] = 1.0f - both - weights[1];
}

// Reads a row of every term before it writes that row, so an output may be an unmoved term.
class BlendWorker {
 public:
  explicit BlendWorker(const BlendArgs& a) : a_(a), height_(a.height), width_(a.width) {
    for (const BlendTerm* term = a.terms; term < a.terms + a.count; ++term)
      flows_.emplace_back(term->flow), weights_.emplace_back(term->weight);
  }

  void operator()(int top, int left) {
    left_ = left, cols_ = std::min(kBlendCols, width_ - left);
    for (int y = top; y < std::min(top + kBlendRows, height_); ++y) {
      for (int term = 0; term < a_.count; ++term) read(term, y);
      for (int c = 0; c < a_.channels; ++c) write(c, y);
      if (y % kCell == kCell - 1 || y == height_ - 1) write_energies(y);
    }
  }

 private:
  static constexpr int kPitch = kBlendCols + kLanes, kRead = kLanes + 3;

  float* row(int term, int c) const { return rows_ + (c * a_.count + term) * kPitch; }
  const float* pixels(int term, int c, int y) const {
    return a_.terms[term].image + (int64_t(c) * height_ + y) * width_;
  }

  NOINLINE void read(int term, int y) {
    const bool moves = a_.terms[term].flow.data;
    if (moves) warp(term, y);
    const float* weight =
        a_.terms[term].weight.data ? weights_[term].row(0, y, left_, left_ + cols_) : nullptr;
    for (int c = 0, cols = cols_; c < a_.channels; ++c) {
      float* to = row(term, c);
      const float* from = moves ? to : pixels(term, c, y) + left_;
      if (weight)
        for (int x = 0; x < cols; ++x) to[x] = from[x] * weight[x];
      else if (!moves)
        std::copy_n(from, cols, to);
    }
  }

  // Motion is smooth, so most lanes move by the same whole pixels and read neighbours in memory.
  NOINLINE void warp(int term, int y) {
    for (int axis = 0; axis < 2; ++axis)
      std::copy_n(flows_[term].row(axis, y, left_, left_ + cols_), cols_, flow_ + axis * kPitch);
    const float *const image = a_.terms[term].image, *const flows = flow_;
    const int cols = cols_, channels = a_.channels, last = height_ - 1;
    const int64_t width = width_, plane = height_ * width, between = a_.count * kPitch;
    float* const warped = row(term, 0);
    for (int x = 0, at = left_ - 1; x < cols; x += kLanes, at += kLanes) {
      Bits whole[2];
      Vec taps[2][4];
      UNROLL for (int axis = 0; axis < 2; ++axis) {
        const Vec flow = load(flows + axis * kPitch + x);
        whole[axis] = __builtin_convertvector(flow, Bits);
        whole[axis] += flow < __builtin_convertvector(whole[axis], Vec);
        cubic_weights(flow - __builtin_convertvector(whole[axis], Vec), taps[axis]);
      }
      for (uint32_t waiting = (1u << std::min(kLanes, cols - x)) - 1; waiting;) {
        const int lane = __builtin_ctz(waiting), across = whole[0][lane], down = whole[1][lane];
        const Bits same = (whole[0] == across) & (whole[1] == down);
        waiting &= ~lane_bits(same);
        const int top = y + down - 1, first = at + across;
        const bool is_inside = top >= 0 && top + 3 <= last && first >= 0 && first + kRead <= width;
        const float* from = is_inside ? image + top * width + first : past_edge(image, top, first);
        const int64_t pitch = is_inside ? width : kRead, step = is_inside ? plane : 4 * kRead;
        float* to = warped + x;
        for (int c = 0; c < channels; ++c, from += step, to += between) {
          Vec sum = {};
          UNROLL for (int r = 0; r < 4; ++r) {
            const float* line = from + r * pitch;
            sum += taps[1][r] * (taps[0][0] * load(line) + taps[0][1] * load(line + 1) +
                                 taps[0][2] * load(line + 2) + taps[0][3] * load(line + 3));
          }
          store(to, same ? sum : load(to));
          __builtin_prefetch(from + 4 * pitch + kLanes);  // for the next row
        }
      }
    }
  }

  // Four rows of each channel, in which the edge pixels go on beyond the edges.
  NOINLINE const float* past_edge(const float* image, int top, int first) const {
    float* to = edge_;
    for (int64_t c = 0; c < a_.channels; ++c)
      for (int y = top; y < top + 4; ++y) {
        const float* line = image + (c * height_ + std::clamp(y, 0, height_ - 1)) * width_;
        for (int x = first; x < first + kRead; ++x) *to++ = line[std::clamp(x, 0, width_ - 1)];
      }
    return edge_;
  }

  NOINLINE void write(int c, int y) {
    const int64_t image = a_.channels * a_.height * a_.width;
    for (int x = 0; x < cols_; x += kStrip) {
      float *out = a_.out + (int64_t(c) * height_ + y) * width_ + left_ + x, *sums = squares_ + x;
      const int count = cols_ - x;
      product(
          a_.matrix, a_.outputs, a_.outputs, a_.count, Strips{row(0, c) + x, kPitch},
          FINISH(o, lane, sum) {
            add(sums + o * kPitch + lane, sum * sum);
            if (lane + kLanes <= count) return store(out + o * image + lane, sum);
            if (lane < count) store_first(out + o * image + lane, sum, count - lane);
          });
    }
  }

  static NOINLINE void store_first(float* to, Vec values, int count) {
    std::memcpy(to, &values, count * sizeof(float));
  }

  NOINLINE void write_energies(int y) {
    const int down = ceil_div(height_, kCell), across = ceil_div(width_, kCell);
    const int whole = cols_ / kCell, rest = cols_ % kCell;
    const float scale = 1.0f / (a_.channels * (y % kCell + 1));
    for (int64_t o = 0; o < a_.outputs; ++o) {
      float* __restrict to = a_.energies + (o * down + y / kCell) * across + left_ / kCell;
      float* __restrict sums = squares_ + o * kPitch;
      for (int x = 0; x < whole; ++x)
        to[x] = (sums[4 * x] + sums[4 * x + 1] + sums[4 * x + 2] + sums[4 * x + 3]) * (scale / 4);
      if (rest) to[whole] = std::accumulate(sums + cols_ - rest, sums + cols_, 0.0f) * scale / rest;
      std::fill_n(sums, kPitch, 0.0f);
    }
  }

  const BlendArgs& a_;
  const int height_, width_;
  int left_ = 0, cols_ = 0;
  std::vector<Enlarger> flows_, weights_;
  const Buffer rows_{a_.count * a_.channels * kPitch}, squares_{a_.outputs * kPitch};
  const Buffer flow_{2 * kPitch}, edge_{(a_.channels + 1) * 4 * kRead + kLanes};
};

void blend(const BlendArgs& a, const Pool& pool) {
  const int64_t across = ceil_div<int64_t>(a.width, kBlendCols);
  run_workers(pool, ceil_div<int64_t>(a.height, kBlendRows) * across, [&](Tasks& tasks) {
    BlendWorker worker(a);
    for (int64_t task; tasks.take(task);)
      worker(task / across * kBlendRows, task % across * kBlendCols);
  });
}
