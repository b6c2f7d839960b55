// The stencil, by a short Fourier transform down the columns and a direct filter along the rows.
//
// A block of `period` extended rows gives period − side + 1 rows of the result. In the frequency
// domain the side² taps of a channel pair shrink to `side` complex ones, and a real signal needs
// only half the frequencies. The transform is a small dense product, halved by pairing row t with
// row period − t, so any even period will do and all three steps run on the same block of
// registers.

struct StencilPlan {
  int period, half, rows;           // half = period / 2; rows of the result per block
  int width;                        // of a tile, in result pixels
  std::vector<float> cosine, sine;  // [f][t] for both up to half

  explicit StencilPlan(const StencilArgs& a) {
    const int side = int(a.side);
    double least = INFINITY;
    for (int n = side + 1; n < 3 * side + 12; n += 2) {
      const double blocks = double(ceil_div<int64_t>(a.out.height, n - side + 1));
      const double filter = 2.0 * a.in.channels * side, transforms = n + 2, copies = 24;
      const double cost = blocks * (n + 2) * (filter + transforms + copies);
      if (cost < least) least = cost, period = n;
    }
    half = period / 2;
    rows = period - side + 1;
    width = int(std::min<int64_t>(ceil_div<int64_t>(a.out.width, kStrip) * kStrip, 512));
    std::vector<float> cos_of(period), sin_of(period);
    for (int t = 0; t < period; ++t) {
      cos_of[t] = float(std::cos(2 * M_PI * t / period));
      sin_of[t] = t % half ? float(std::sin(2 * M_PI * t / period)) : 0;
    }
    cosine.resize((half + 1) * (half + 1));
    sine.resize(cosine.size());
    for (int f = 0; f <= half; ++f) {
      for (int t = 0, turn = 0; t <= half; ++t, turn += turn + f < period ? f : f - period) {
        cosine[f * (half + 1) + t] = cos_of[turn];
        sine[f * (half + 1) + t] = sin_of[turn];
      }
    }
  }
};

class StencilWorker {
 public:
  StencilWorker(const StencilArgs& a, const StencilPlan& plan)
      : a_(a),
        plan_(plan),
        channels_(int(a.in.channels)),
        side_(int(a.side)),
        bins_(plan.half + 1),
        span_(int(std::min<int64_t>(plan.width, a.out.width)) + side_ - 1),
        pitch_(std::max(ceil_div(span_, kStrip) * kStrip, ceil_div(plan.width + side_, 16) * 16) |
               16),
        tap_pitch_(ceil_div(channels_ * channels_ * side_, kStrip) * kStrip),
        columns_(a.in),
        folded_(int64_t(plan.period) * pitch_),
        spectrum_(int64_t(2) * bins_ * channels_ * pitch_),
        filtered_(int64_t(2) * bins_ * channels_ * kStrip, false),
        even_(bins_ * kStrip, false),
        responses_(int64_t(2) * bins_ * tap_pitch_, false) {}

  void run(int64_t image, int64_t top, int64_t left) {
    if (a_.taps + image * a_.taps_stride != taps_) transform_taps(a_.taps + image * a_.taps_stride);
    if (left != left_) columns_.start_at(left_ = left, span_);
    const int width = int(std::min<int64_t>(plan_.width, a_.out.width - left));
    for (int c = 0; c < channels_; ++c) transform(image, c, top, width);
    for (int x = 0; x < width; x += kStrip) {
      for (int f = 0; f < bins_; ++f) {
        for (int t : {2 * f, 2 * f + 1}) prefetch_result(image, top, t, left + x);
        int c = 0;
        for (; c + 3 <= channels_; c += 3) filter<3>(f, c, x);
        for (; c < channels_; ++c) filter<1>(f, c, x);
      }
      for (int c = 0; c < channels_; ++c)
        invert(image, c, top, left + x, std::min(kStrip, width - x));
    }
  }

 private:
  // Part 0 sums against cosines and part 1 against sines.
  float* spectrum(int f, int part, int c) const {
    return spectrum_ + ((int64_t(f) * 2 + part) * channels_ + c) * pitch_;
  }
  float* filtered(int f, int part, int c) const {
    return filtered_ + ((int64_t(c) * 2 + part) * bins_ + f) * kStrip;
  }
  float* response(int f, int part) const {
    return responses_ + (int64_t(f) * 2 + part) * tap_pitch_;
  }

  // response(f, part)[c_in][dx][c_out], scaled for the inverse transform.
  void transform_taps(const float* taps) {
    taps_ = taps;
    const int C = channels_, k = side_, half = plan_.half;
    Buffer by_row(int64_t(k) * tap_pitch_);
    for (int out = 0; out < C; ++out)
      for (int in = 0; in < C; ++in)
        for (int dy = 0; dy < k; ++dy)
          for (int dx = 0; dx < k; ++dx)
            by_row[int64_t(dy) * tap_pitch_ + (in * k + dx) * C + out] = *taps++;
    Buffer waves(2 * bins_ * k, false);
    for (int dy = 0; dy < k; ++dy) {
      const int t = dy <= half ? dy : plan_.period - dy;
      for (int f = 0; f < bins_; ++f) {
        const float scale = (f == 0 || f == half ? 1.0f : 2.0f) / plan_.period;
        waves[(dy * bins_ + f) * 2] = scale * plan_.cosine[t * bins_ + f];
        waves[(dy * bins_ + f) * 2 + 1] = (dy == t ? scale : -scale) * plan_.sine[t * bins_ + f];
      }
    }
    for (int x = 0; x < tap_pitch_; x += kStrip)
      product(waves, 2 * bins_, 2 * bins_, k, Strips{by_row + x, tap_pitch_},
              StoreStrips{responses_ + x, tap_pitch_});
  }

  void transform(int64_t image, int c, int64_t top, int width) {
    const int half = plan_.half, period = plan_.period;
    const int needed = width + side_ - 1;
    for (int t = 0; t < period; ++t) {
      columns_.read(folded_ + t * pitch_, image, c, top + t);
    }
    for (int t = 1; t < half; ++t) {  // sums stay in row t, differences go to row period − t
      float *early = folded_ + t * pitch_, *late = folded_ + (period - t) * pitch_;
      for (int x = 0; x < needed; x += kLanes) {
        const Vec first = load(early + x), second = load(late + x);
        store(early + x, first + second);
        store(late + x, first - second);
      }
    }
    const int64_t next_bin = int64_t(2) * channels_ * pitch_;
    for (int x = 0; x < needed; x += kStrip) {
      product(plan_.cosine.data(), bins_, bins_, bins_, Strips{folded_ + x, pitch_},
              StoreStrips{spectrum(0, 0, c) + x, next_bin});
      product(plan_.sine.data() + bins_, bins_, bins_, half - 1,
              Strips{folded_ + (period - 1) * pitch_ + x, -pitch_},
              StoreStrips{spectrum(0, 1, c) + x, next_bin});
    }
  }

  // One frequency of `Count` result channels: the spectrum times the conjugate response.
  template <int Count>
  void filter(int f, int first, int x) {
    Block<2 * Count> block;
    const int C = channels_;
    for (int c = 0; c < C; ++c) {
      const float *cosines = spectrum(f, 0, c) + x, *sines = spectrum(f, 1, c) + x;
      const float *even = response(f, 0) + c * side_ * C + first, *odd = even + tap_pitch_;
      for (int dx = 0; dx < side_; ++dx, even += C, odd += C) {
        block.add(cosines + dx, [&](int o) { return o < Count ? even[o] : odd[o - Count]; });
        block.template add<Count>(sines + dx,
                                  [&](int o) { return o < Count ? odd[o] : even[o - Count]; });
      }
    }
    UNROLL for (int o = 0; o < 2 * Count; ++o) {
      float* to = filtered(f, o / Count, first + o % Count);
      UNROLL for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, block.sum[o][v]);
    }
  }

  float* result(int64_t image, int c, int64_t y, int64_t x) const {
    return a_.out.data + ((image * channels_ + c) * a_.out.height + y) * a_.out.width + x;
  }

  // Fetched while the filter computes, the result's lines do not stall the stores later.
  INLINE void prefetch_result(int64_t image, int64_t top, int t, int64_t left) const {
    if (t >= plan_.rows || top + t >= a_.out.height) return;
    for (int c = 0; c < channels_; ++c)
      for (int x = 0; x < kStrip; x += 16)
        __builtin_prefetch(result(image, c, top + t, left + x), 1, 2);
  }

  void invert(int64_t image, int c, int64_t top, int64_t left, int width) {
    const int rows = int(std::min<int64_t>(plan_.rows, a_.out.height - top));
    const int pairs = std::min(rows, bins_), period = plan_.period;
    const int64_t pitch = a_.out.width;
    float* out = result(image, c, top, left);
    const float bias = a_.bias[image * a_.bias_stride + c];
    const float* even = even_;
    auto write = [=](int t, int lane, Vec value) __attribute__((always_inline)) {
      if (lane + kLanes <= width) return store(out + t * pitch + lane, value);
      for (int x = lane; x < width; ++x) out[t * pitch + x] = value[x - lane];
    };
    product(plan_.cosine.data(), bins_, pairs, bins_, Strips{filtered(0, 0, c)},
            StoreStrips{even_});
    product(plan_.sine.data() + bins_, bins_, pairs, plan_.half - 1, Strips{filtered(1, 1, c)},
            [=](int t, int lane, Vec odd) __attribute__((always_inline)) {
              const Vec centre = load(even + t * kStrip + lane) + bias;
              write(t, lane, centre - odd);
              if (period - t < rows) write(period - t, lane, centre + odd);
            });
  }

  const StencilArgs& a_;
  const StencilPlan& plan_;
  // The pitch holds whole strips, and an odd number of cache lines so that rows do not collide.
  const int channels_, side_, bins_, span_, pitch_, tap_pitch_;
  Columns columns_;
  Buffer folded_, spectrum_, filtered_, even_, responses_;
  const float* taps_ = nullptr;
  int64_t left_ = -1;
};

void stencil(const StencilArgs& a, const Pool& pool) {
  const StencilPlan plan(a);
  const int64_t across = ceil_div<int64_t>(a.out.width, plan.width);
  const int64_t down = ceil_div<int64_t>(a.out.height, plan.rows);
  // A task is a run of blocks, so that threads fault in different pages of a new result.
  const int64_t run = std::clamp<int64_t>(a.in.batch * down / (8 * pool.threads), 1, down);
  const int64_t runs = ceil_div(down, run);
  const bool small = a.in.batch * a.out.height * a.out.width * a.side < 1 << 15;
  run_workers(Pool{pool.parallel_for, small ? 1 : pool.threads}, a.in.batch * runs,
              [&](Tasks& tasks) {
                StencilWorker worker(a, plan);
                for (int64_t task; tasks.take(task);) {
                  const int64_t first = task % runs * run;
                  for (int64_t y = first; y < std::min(first + run, down); ++y)
                    for (int64_t x = 0; x < across; ++x)
                      worker.run(task / runs, y * plan.rows, x * plan.width);
                }
              });
}
