// What the estimator is told about each sampled block: `statistics` in patchpca/noise/blocks.py.

constexpr int kBlockPixels = kBlock * kBlock, kBlockCells = kBlockPixels / (kCell * kCell);
constexpr float kFloor = 1e-11f, kCellFloor = 1e-36f;
constexpr int kCellRanks[kRanks] = {1, 4, 8, 12, 15};
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// The DCT of `Side` vectors that lie `step` apart, in place. The rows of its matrix are symmetric
// and antisymmetric in turn, which halves the products.
template <int Side>
INLINE void dct_line(Vec* line, int step, const float* matrix) {
  Vec folded[2][Side / 2];
  UNROLL for (int i = 0; i < Side / 2; ++i) {
    const Vec a = line[i * step], b = line[(Side - 1 - i) * step];
    folded[0][i] = a + b, folded[1][i] = a - b;
  }
  UNROLL for (int k = 0; k < Side; ++k) {
    Vec sum = folded[k % 2][0] * matrix[k * kBlock];
    UNROLL for (int i = 1; i < Side / 2; ++i) sum += folded[k % 2][i] * matrix[k * kBlock + i];
    line[k * step] = sum;
  }
}

// That of each square of `Side` pixels in a block.
template <int Side>
NOINLINE void dct_squares(Vec* block, const float* matrix) {
  NO_UNROLL for (int at = 0; at < kBlockPixels; at += Side) dct_line<Side>(block + at, 1, matrix);
  NO_UNROLL for (int y = 0; y < kBlock; y += Side) {
    NO_UNROLL for (int x = 0; x < kBlock; ++x)
        dct_line<Side>(block + y * kBlock + x, kBlock, matrix);
  }
}

// Takes `kLanes` blocks at a time. Each is scaled in its own type T, and then becomes one lane.
template <class T>
class StatisticsWorker {
 public:
  explicit StatisticsWorker(const BlockFeatureArgs& a)
      : a_(a), channels_(int(a.channels)), extents_(kLanes * channels_) {}

  void operator()(int64_t first) {
    const int count = int(std::min<int64_t>(kLanes, a_.planes * a_.count - first));
    for (int lane = 0; lane < count; ++lane) read(first + lane, lane);
    for (int c = 0; c < channels_; ++c) centre(c);
    Vec variance = {}, third = {}, fourth = {};
    for (int c = 0; c < channels_; ++c) {
      mix(c);
      if (c == 0) moments(variance, third, fourth);
      spectral(results(c));
      local(results(c) + kSpectral, cells(c));
    }
    const Vec skew = third / (variance * root(variance));
    const Vec kurtosis = logarithm(fourth / (variance * variance) / 3.0f + 0.1f);
    for (int lane = 0; lane < count; ++lane) {
      float* shapes = a_.shapes + (first + lane) * kShapes;
      shapes[0] = std::asinh(skew[lane]), shapes[1] = kurtosis[lane];
      write(first + lane, lane);
    }
  }

 private:
  struct Extent {
    T low, range;
  };
  static constexpr int kMeanAt = kSpectral + kLocal, kResults = kMeanAt + 1;

  Vec* vectors(int at) const { return reinterpret_cast<Vec*>(memory_ + at * kLanes); }
  Vec* own(int c) const { return vectors(2 * c * kBlockPixels); }
  Vec* cells(int c) const { return own(c) + kBlockPixels; }
  Vec* axis() const { return own(channels_); }
  Vec* results(int c) const { return cells(channels_) + c * kResults; }
  T* values(int64_t block) const { return static_cast<T*>(a_.values) + block * (channels_ + 2); }

  // The range is NaN if there is a hole.
  static Extent extent_of(const T* pixels, T& high) {
    typedef T Wide __attribute__((vector_size(sizeof(Vec))));
    constexpr int kWide = sizeof(Wide) / sizeof(T);
    constexpr T kLargest = sizeof(T) == 4 ? T(kLargestValue) : T(1e300);
    Wide lows = pixels[0] - Wide{}, highs = lows, spoilt = {};
    for (int i = 0; i < kBlockPixels; i += kWide) {
      Wide v;
      __builtin_memcpy(&v, pixels + i, sizeof v);
      lows = v < lows ? v : lows, highs = v > highs ? v : highs, spoilt += v - v;
    }
    T low = high = pixels[0], nan_or_zero = 0;
    for (int i = 0; i < kWide; ++i)
      low = std::min<T>(low, lows[i]), high = std::max<T>(high, highs[i]), nan_or_zero += spoilt[i];
    return {low, std::max(high, -low) < kLargest ? high - low + nan_or_zero : kNan};
  }

  NOINLINE void read(int64_t block, int lane) {
    const T* pixels = static_cast<const T*>(a_.blocks) + block * channels_ * kBlockPixels;
    Extent* extents = &extents_[lane * channels_];
    T low = pixels[0], high = low, widest = 0;
    for (int c = 0; c < channels_; ++c) {
      T highest;
      extents[c] = extent_of(pixels + c * kBlockPixels, highest);
      low = std::min(low, extents[c].low), high = std::max(high, highest);
      widest = std::isnan(extents[c].range) ? kNan : std::max(widest, extents[c].range);
    }
    widest_[lane] = widest;
    if (!(widest > 0)) return;  // the lane keeps older numbers, and its results are not used
    values(block)[channels_] = low, values(block)[channels_ + 1] = high;

    int as_next = 0, at_low = 0, at_high = 0;
    for (int c = 0; c < channels_; ++c, pixels += kBlockPixels) {
      for (int i = 1; i < kBlockPixels; ++i) as_next += pixels[i] == pixels[i - 1];
      for (int i = 0; i < kBlockPixels; ++i)
        at_low += pixels[i] == low, at_high += pixels[i] == high;
      const T unit = extents[c].range > 0 ? extents[c].range : widest;
      T origins[kBlock];
      std::fill_n(origins, kBlock, extents[c].low);
      scale(own(c), lane, pixels, kBlock, origins, unit);
      for (int at = 0; at < kBlockPixels; at += kCell * kBlock) {
        for (int x = 0; x < kBlock; ++x) origins[x] = pixels[at + x / kCell * kCell];
        scale(cells(c) + at, lane, pixels + at, kCell, origins, unit);
      }
    }
    float* shapes = a_.shapes + block * kShapes;
    shapes[2] = float(as_next) / (channels_ * (kBlockPixels - 1));
    shapes[3] = float(at_low) / (channels_ * kBlockPixels);
    shapes[4] = float(at_high) / (channels_ * kBlockPixels);
  }

  // Puts (pixel − origin) / unit into one lane, with an origin for each column.
  static INLINE void scale(Vec* to, int lane, const T* pixels, int rows, const T* origins, T unit) {
    float scaled[kBlockPixels];
    for (int y = 0; y < rows; ++y) {
      NO_UNROLL for (int x = 0; x < kBlock; ++x) scaled[y * kBlock + x] =
          float((pixels[y * kBlock + x] - origins[x]) / unit);
    }
    float* lanes = reinterpret_cast<float*>(to) + lane;
    UNROLL for (int i = 0; i < rows * kBlock; ++i) lanes[i * kLanes] = scaled[i];
  }

  void centre(int c) {
    Vec *pixels = own(c), total = {};
    for (int y = 0; y < kBlock; ++y) {
      Vec row = {};
      UNROLL for (int x = 0; x < kBlock; ++x) row += pixels[y * kBlock + x];
      total += row;
    }
    const Vec mean = results(c)[kMeanAt] = total / float(kBlockPixels);
    for (int i = 0; i < kBlockPixels; ++i) pixels[i] -= mean;
  }

  // The blocks along one colour axis, in units of their widest range.
  void mix(int which) {
    Vec* __restrict to = axis();
    for (int c = 0; c < channels_; ++c) {
      Vec weight = {};
      for (int lane = 0; lane < kLanes; ++lane)
        if (widest_[lane] > 0) weight[lane] = extents_[lane * channels_ + c].range / widest_[lane];
      weight *= a_.colours[which * channels_ + c];
      const Vec* __restrict from = own(c);
      for (int i = 0; i < kBlockPixels; ++i) to[i] = (c ? to[i] : Vec{}) + weight * from[i];
    }
  }

  // Where a pixel lies from the corner of its cell, and where that corner lies in the block.
  static constexpr int within(int pixel) { return pixel / kCell * kBlock + pixel % kCell; }
  static constexpr int corner(int cell) { return kCell * within(cell); }

  // Of the pixels about the means of their cells.
  void moments(Vec& variance, Vec& third, Vec& fourth) const {
    for (int cell = 0; cell < kBlockCells; ++cell) {
      const Vec* pixels = axis() + corner(cell);
      Vec total = {};
      UNROLL for (int i = 0; i < kCell * kCell; ++i) total += pixels[within(i)];
      UNROLL for (int i = 0; i < kCell * kCell; ++i) {
        const Vec residual = pixels[within(i)] - total / float(kCell * kCell);
        const Vec square = residual * residual;
        variance += square, third += square * residual, fourth += square * square;
      }
    }
    variance = variance / float(kBlockPixels) + kFloor;
    third /= float(kBlockPixels), fourth /= float(kBlockPixels);
  }

  NOINLINE void spectral(Vec* to) {
    constexpr int kSide = kBlock / 2, kColumns = kBands + kSide * kSide;
    dct_squares<kBlock>(axis(), a_.whole);
    Vec bands[kBands] = {}, rings[kRings] = {};
    for (int group = 0; group < kSide * kSide; ++group) {
      Vec energy = splat(kFloor);
      UNROLL for (int member = 0; member < 4; ++member) {
        const int i = (group / kSide * 2 + member / 2) * kBlock + group % kSide * 2 + member % 2;
        const Vec square = axis()[i] * axis()[i];
        const float* weights = a_.bands + i * kColumns;
        UNROLL for (int band = 0; band < kBands; ++band) bands[band] += weights[band] * square;
        energy += weights[kBands + group] * square;
      }
      energy = logarithm(energy);
      UNROLL for (int r = 0; r < kRings; ++r) rings[r] += a_.rings[group * kRings + r] * energy;
    }
    UNROLL for (int band = 0; band < kBands; ++band) to[band] = logarithm(bands[band] + kFloor);
    UNROLL for (int r = 0; r < kRings; ++r) to[kBands + r] = rings[r];
  }

  NOINLINE void local(Vec* to, Vec* block) {
    dct_squares<kCell>(block, a_.cellwise);
    Vec fine[kBlockCells], slopes = {};
    for (int cell = 0; cell < kBlockCells; ++cell) {
      const Vec* coefficients = block + corner(cell);
      Vec energies[3] = {};  // of the mean, of the two slopes, and of the rest
      UNROLL for (int i = 0; i < kCell * kCell; ++i) {
        const Vec coefficient = coefficients[within(i)];
        energies[std::min(i / kCell + i % kCell, 2)] += coefficient * coefficient;
      }
      slopes += logarithm(energies[1] / 2.0f + kFloor);
      Vec inserted = energies[2] / float(kCell * kCell - 3);
      for (int i = 0; i < cell; ++i) {
        const Vec held = fine[i];
        fine[i] = inserted < held ? inserted : held;
        inserted = inserted < held ? held : inserted;
      }
      fine[cell] = inserted;
    }
    for (int rank = 0; rank < kRanks; ++rank)
      to[rank] = logarithm(fine[kCellRanks[rank]] + kCellFloor);
    to[kRanks] = slopes / float(kBlockCells);
  }

  void write(int64_t block, int lane) const {
    float *spectral = a_.spectral + block * channels_ * kSpectral,
          *local = a_.local + block * channels_ * kLocal, *level = a_.level + block * channels_;
    if (!(widest_[lane] > 0)) {
      std::fill_n(spectral, channels_ * kSpectral, kNan);
      std::fill_n(local, channels_ * kLocal, kNan);
      std::fill_n(level, channels_, kNan);
      std::fill_n(a_.shapes + block * kShapes, kShapes, kNan);
      std::fill_n(values(block), channels_ + 2, kNan);
      return;
    }
    const float common_unit = 2 * float(std::log(widest_[lane]));
    for (int c = 0; c < channels_; ++c, spectral += kSpectral, local += kLocal) {
      const auto [low, range] = extents_[lane * channels_ + c];
      const Vec* found = results(c);
      const float own_unit = 2 * float(std::log(range));
      for (int i = 0; i < kSpectral; ++i) spectral[i] = found[i][lane] + common_unit;
      for (int i = 0; i < kLocal; ++i) local[i] = found[kSpectral + i][lane] + own_unit;
      const bool has_middle = found[kSpectral + kRanks / 2][lane] > std::log(2 * kCellFloor);
      level[c] = range > 0 ? local[has_middle ? kRanks / 2 : kRanks - 1] : kNan;
      values(block)[c] = low + found[kMeanAt][lane] * range;
    }
  }

  const BlockFeatureArgs& a_;
  const int channels_;
  std::vector<Extent> extents_;
  T widest_[kLanes] = {};
  const Buffer memory_{((2 * channels_ + 1) * kBlockPixels + channels_ * kResults) * kLanes};
};
