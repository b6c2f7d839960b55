// The stencil, by Fourier transforms of tiles that stay in the cache.
//
// A tile of 2m real rows is taken as m complex ones: row t plus i times row t + m, turned by
// exp(iπt / 2m). Products of their spectra then give a convolution that wraps around with a change
// of sign. What wraps is thrown away anyway, and no frequency needs a case of its own.

INLINE float* result_row(const StencilArgs& a, int64_t image, int c, int64_t y) {
  return a.out.data + ((image * a.in.channels + c) * a.out.height + y) * a.out.width;
}

struct TileSize {
  int height, width;  // of the extended image, in multiples of 2·kLanes and kLanes
};

// The tile that costs least for one image, so that the batch and the threads never change a bit.
TileSize stencil_tile(const StencilArgs& a) {
  const int64_t channels = a.in.channels, halo = a.side - 1;
  std::vector<int> lengths;
  for (int n = kLanes; n <= 2 * std::max<int64_t>(a.side, 64); n *= 2)
    for (int odd : {1, 3, 5}) lengths.push_back(n * odd);
  TileSize best{};
  double least = INFINITY;
  for (int half : lengths) {
    for (int width : lengths) {
      if (std::min(2 * half, width) <= halo) continue;
      const double tiles = std::ceil(double(a.out.height) / (2 * half - halo)) *
                           std::ceil(double(a.out.width) / (width - halo));
      const double area = 2.0 * half * width, transform = 12 + 256.0 / width;
      const double work = tiles * (2 * transform + channels) + channels * transform / 2;
      // Spectra and responses that outgrow the cache take up to twice as long.
      const double cost = area * work * (1 + std::min(area * channels * (channels + 1) / 1e6, 1.0));
      if (cost < least) least = cost, best = {2 * half, width};
    }
  }
  return best;
}

struct StencilPlan {
  int half, width;  // of a tile: its complex rows, and its columns
  int rows, cols;   // of the result that it gives
  Fourier down, across;
  std::vector<Turn> twist;

  StencilPlan(TileSize tile, int side)
      : half(tile.height / 2),
        width(tile.width),
        rows(tile.height - side + 1),
        cols(width - side + 1),
        down(half),
        across(width),
        twist(turns(half, 4 * half)) {}
};

class StencilWorker {
 public:
  StencilWorker(const StencilArgs& a, const StencilPlan& plan)
      : a_(a),
        plan_(plan),
        channels_(int(a.in.channels)),
        bands_(plan.half / kLanes),
        pitch_(plan.width | 16),
        plane_(int64_t(bands_) * plan.width + 1),
        columns_(a.in),
        pixels_(int64_t(2) * plan.half * pitch_, false),
        column_(new Complex[plan.half]),
        spectra_(new Complex[channels_ * plane_]),
        inputs_(new Complex[channels_]),
        responses_(new Complex[channels_ * plane_ * channels_]) {}

  void run(int64_t image, int64_t top, int64_t left) {
    if (a_.taps + image * a_.taps_stride != taps_) transform_taps(a_.taps + image * a_.taps_stride);
    if (left != left_) columns_.start_at(left_ = left, plan_.width);
    const int rows = int(std::min<int64_t>(plan_.rows, a_.out.height - top));
    const int cols = int(std::min<int64_t>(plan_.cols, a_.out.width - left));
    for (int c = 0; c < channels_; ++c) {
      for (int t = 0; t < 2 * plan_.half; ++t)
        columns_.read(pixels_ + t * pitch_, image, c, top + t);
      transform_columns(&spectra_[c * plane_], cols + int(a_.side) - 1);
    }
    for (int band = 0; band < bands_; ++band) filter(band);
    for (int c = 0; c < channels_; ++c) {
      invert_columns(&spectra_[c * plane_], cols, a_.bias[image * a_.bias_stride + c]);
      for (int t = 0; t < rows; ++t)
        std::copy_n(pixels_ + t * pitch_, cols, result_row(a_, image, c, top + t) + left);
    }
  }

 private:
  // From `pixels_` to spectrum[band][column], where a band is kLanes frequencies. Only the first
  // `used` columns matter.
  void transform_columns(Complex* spectrum, int used) {
    const int half = plan_.half, width = plan_.width;
    const int64_t pitch = pitch_;
    Complex* column = column_.get();
    int x = 0;
    for (; x < used; x += kLanes) {
      const float *re = pixels_ + x, *im = re + half * pitch;
      for (int t = 0; t < half; ++t)
        column[t] = plan_.twist[t].of<false>({load(re + t * pitch), load(im + t * pitch)});
      plan_.down.forward(column);
      for (int band = 0; band < bands_; ++band)
        transpose(spectrum + band * width + x, column + band * kLanes);
    }
    for (int band = 0; band < bands_; ++band)
      for (int rest = x; rest < width; ++rest) spectrum[band * width + rest] = {Vec{}, Vec{}};
  }

  void invert_columns(const Complex* spectrum, int used, float bias) {
    const int half = plan_.half;
    const int64_t pitch = pitch_;
    Complex* column = column_.get();
    for (int x = 0; x < used; x += kLanes) {
      for (int band = 0; band < bands_; ++band)
        transpose(column + band * kLanes, spectrum + band * plan_.width + x);
      plan_.down.back(column);
      float *re = pixels_ + x, *im = re + half * pitch;
      for (int t = 0; t < half; ++t) {
        const Complex value = plan_.twist[t].of<true>(column[t]);
        store(re + t * pitch, value.re + bias), store(im + t * pitch, value.im + bias);
      }
    }
  }

  void transform_taps(const float* taps) {
    taps_ = taps;
    const int side = int(a_.side);
    const float scale = 1.0f / plan_.half / plan_.width;
    std::fill_n(pixels_ + 0, 2 * plan_.half * pitch_, 0.0f);
    for (int64_t pair = 0; pair < int64_t(channels_) * channels_; ++pair) {
      for (int y = 0; y < side; ++y)
        for (int x = 0; x < side; ++x) pixels_[y * pitch_ + x] = scale * *taps++;
      Complex* response = &responses_[pair * plane_];
      transform_columns(response, side);
      for (int band = 0; band < bands_; ++band) plan_.across.forward(response + band * plan_.width);
    }
  }

  // Along the rows of one band: there, times the conjugate responses, and back.
  void filter(int band) {
    const int width = plan_.width, channels = channels_;
    const int64_t plane = plane_;
    Complex* spectra = &spectra_[band * width];
    for (int c = 0; c < channels; ++c) plan_.across.forward(spectra + c * plane);
    with_constant(
        channels, [&](auto count) __attribute__((always_inline)) {
          Complex* __restrict inputs = inputs_.get();
          for (int x = 0; x < width; ++x) {
            const Complex* response = &responses_[band * width + x];
            for (int c = 0; c < count; ++c) inputs[c] = spectra[c * plane + x];
            for (int out = 0; out < count; ++out) {
              Complex sum(Vec{}, Vec{});
              for (int c = 0; c < count; ++c, response += plane) {
                const Complex a = inputs[c], b = *response;
                sum = {sum.re + a.re * b.re + a.im * b.im, sum.im + a.im * b.re - a.re * b.im};
              }
              spectra[out * plane + x] = sum;
            }
          }
        });
    for (int c = 0; c < channels; ++c) plan_.across.back(spectra + c * plane);
  }

  const StencilArgs& a_;
  const StencilPlan& plan_;
  // Rows and planes are padded, so that they do not collide in the cache.
  const int channels_, bands_, pitch_;
  const int64_t plane_;
  Columns columns_;
  Buffer pixels_;
  std::unique_ptr<Complex[]> column_, spectra_, inputs_, responses_;
  const float* taps_ = nullptr;
  int64_t left_ = -1;
};

// Taps this few cost less than the transforms, so they are applied as they are, a row at a time.
constexpr int kLargestDirectSide = 3;

void direct_stencil(const StencilArgs& a, const Pool& pool) {
  constexpr int kWidth = 256, kHeight = 16, kPitch = kWidth + 16;
  const int channels = int(a.in.channels), side = int(a.side), count = channels * side * side;
  const int64_t down = ceil_div<int64_t>(a.out.height, kHeight);
  run_workers(pool, a.in.batch * down, [&](Tasks& tasks) {
    Columns columns(a.in);
    Buffer rows(int64_t(channels) * side * kPitch), results(int64_t(channels) * kPitch, false);
    std::vector<const float*> inputs(count);
    for (int64_t task; tasks.take(task);) {
      const int64_t image = task / down, top = task % down * kHeight;
      const Buffer taps = transposed(a.taps + image * a.taps_stride, channels, count);
      const float* bias = a.bias + image * a.bias_stride;
      auto row = [&](int c, int64_t y) { return rows + (y % side * channels + c) * kPitch; };
      for (int64_t left = 0; left < a.out.width; left += kWidth) {
        const int width = int(std::min<int64_t>(kWidth, a.out.width - left));
        columns.start_at(left, width + side - 1);
        for (int64_t y = top; y < std::min(top + kHeight, a.out.height); ++y) {
          for (int c = 0, i = 0; c < channels; ++c) {
            for (int dy = 0; dy < side; ++dy) {
              float* from = row(c, y + dy);
              if (y == top || dy == side - 1) columns.read(from, image, c, y + dy);
              for (int dx = 0; dx < side; ++dx) inputs[i++] = from + dx;
            }
          }
          for (int x = 0; x < width; x += kStrip)
            product(
                taps, channels, channels, count, GET(i) { return inputs[i] + x; },
                FINISH(c, lane, sum) { store(results + c * kPitch + x + lane, sum + bias[c]); });
          for (int c = 0; c < channels; ++c)
            std::copy_n(results + c * kPitch, width, result_row(a, image, c, y) + left);
        }
      }
    }
  });
}

void stencil(const StencilArgs& a, const Pool& all) {
  const bool small = a.in.batch * a.in.channels * a.out.height * a.out.width < 1 << 14;
  const Pool pool{all.parallel_for, small ? 1 : all.threads};
  if (a.side <= kLargestDirectSide) return direct_stencil(a, pool);
  const StencilPlan plan(stencil_tile(a), int(a.side));
  const int64_t across = ceil_div<int64_t>(a.out.width, plan.cols);
  const int64_t down = ceil_div<int64_t>(a.out.height, plan.rows);
  // A task is a run of tiles, so that threads fault in different pages of a new result.
  const int64_t tiles = a.in.batch * down * across,
                run = ceil_div<int64_t>(tiles, 4 * pool.threads);
  run_workers(pool, ceil_div(tiles, run), [&](Tasks& tasks) {
    StencilWorker worker(a, plan);
    for (int64_t task; tasks.take(task);)
      for (int64_t i = task * run; i < std::min((task + 1) * run, tiles); ++i)
        worker.run(i / across / down, i / across % down * plan.rows, i % across * plan.cols);
  });
}
