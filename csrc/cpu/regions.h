// Copying constant regions into a result. patchpca/retouch/regions.py defines them.

// A bit for each pixel or cell. Spare bits end each row, so the whole mask shifts as one string.
class Mask {
 public:
  Mask(int64_t height, int64_t width) : pitch_(width / 64 + 2), words_(height * pitch_) {}

  int64_t pitch() const { return pitch_; }
  uint64_t* row(int64_t y) { return words_.data() + y * pitch_; }
  const uint64_t* row(int64_t y) const { return words_.data() + y * pitch_; }
  void set(int64_t y, int64_t x) { row(y)[x / 64] |= uint64_t(1) << x % 64; }
  bool at(int64_t y, int64_t x) const { return y >= 0 && x >= 0 && row(y)[x / 64] >> x % 64 & 1; }
  bool any() const {
    return std::any_of(words_.begin(), words_.end(), [](auto w) { return w; });
  }

  // Merges each bit with the one of `other` that lies so far below it and to its right, or with
  // zero if there is none. `other` may be this mask.
  template <class Merge>
  NOINLINE void merge(const Mask& other, int down, int across, Merge merged) {
    const int64_t size = words_.size(), shift = across & 63;
    const int64_t ahead = down * pitch_ + (across - shift) / 64;
    const int64_t begin = std::clamp<int64_t>(-ahead, 0, size);
    const int64_t end = std::clamp<int64_t>(size - 1 - ahead, begin, size);
    spare_.resize(size);
    uint64_t* __restrict to = spare_.data();
    const uint64_t *own = words_.data(), *from = other.words_.data();
    auto joined = [&](uint64_t low, uint64_t high) {
      return low >> shift | high << 1 << (63 - shift);
    };
    auto word = [&](int64_t i) { return i >= 0 && i < size ? from[i] : 0; };
    auto near_end = [&](int64_t i) {
      to[i] = merged(own[i], joined(word(i + ahead), word(i + ahead + 1)));
    };
    for (int64_t i = 0; i < begin; ++i) near_end(i);
    for (int64_t i = begin; i < end; ++i)
      to[i] = merged(own[i], joined(from[i + ahead], from[i + ahead + 1]));
    for (int64_t i = end; i < size; ++i) near_end(i);
    words_.swap(spare_);
  }

  // Merges each bit with all those in the rectangle from it to so far below it and to its right.
  template <class Merge>
  void sweep(int down, int across, Merge merged) {
    sweep_along(down, 1, 0, merged);
    sweep_along(across, 0, 1, merged);
  }

 private:
  template <class Merge>
  void sweep_along(int length, int down, int across, Merge merged) {
    for (int done = 0, step; (step = std::min(done + 1, std::abs(length) - done)); done += step) {
      const int signed_step = length < 0 ? -step : step;
      merge(*this, down * signed_step, across * signed_step, merged);
    }
  }

  int64_t pitch_;
  std::vector<uint64_t> words_, spare_;
};

struct Both {
  INLINE uint64_t operator()(uint64_t a, uint64_t b) const { return a & b; }
};
struct Either {
  INLINE uint64_t operator()(uint64_t a, uint64_t b) const { return a | b; }
};
struct FirstOnly {
  INLINE uint64_t operator()(uint64_t a, uint64_t b) const { return a & ~b; }
};

// The constant regions of one channel.
class Regions {
 public:
  Regions(const float* pixels, int64_t row_stride, int height, int width)
      : pixels_(pixels), row_stride_(row_stride), height_(height), width_(width) {}

  void copy_to(float* result, int64_t row_stride) const {
    Mask as_right(height_, width_), as_below(height_, width_);
    for (int y = 0; y < height_; ++y) {
      compare(as_right.row(y), line(y), line(y) + 1, width_ - 1);
      if (y + 1 < height_) compare(as_below.row(y), line(y), line(y + 1), width_);
    }
    // Larger constant shapes are made of these overlapping 3×3 squares, marked at their corners.
    Mask small = as_right;
    small.sweep(2, 1, Both());
    for (const int down : {0, 1}) small.merge(as_below, down, 0, Both());
    Mask squares = small;
    squares.sweep(kSquare - 3, kSquare - 3, Both());
    if (!squares.any()) return;

    Mask rings = small;
    for (const auto [down, across] : kRing)
      if (down || across) rings.merge(small, 2 * down, 2 * across, Both());
    rings.merge(as_right, kSpeck, kSpeck, FirstOnly());
    const Mask doubted = doubted_cells(squares, rings);
    squares.sweep(1 - kSquare, 1 - kSquare, Either());
    for (int y = 0; y < height_; ++y)
      copy_row(result + y * row_stride, line(y), squares.row(y), doubted.row(y / kCell));
  }

 private:
  static constexpr int kSquare = 9, kSpeck = 3, kLonelySpeck = 11, kSpread = 13;
  struct Place {
    int down, across;
  };
  static constexpr Place kLarge[] = {{7, 7}, {3, 15}, {15, 3}};
  static constexpr Place kRing[] = {{0, 0}, {0, 1}, {0, 2}, {1, 0}, {1, 2}, {2, 0}, {2, 1}, {2, 2}};

  const float* line(int64_t y) const { return pixels_ + y * row_stride_; }

  static void compare(uint64_t* to, const float* a, const float* b, unsigned count) {
    for (unsigned first = 0; first < count; first += 64) {
      const unsigned end = std::min(first + 64, count);
      uint64_t word = 0;
      unsigned x = first;
      for (; x + kLanes <= end; x += kLanes)
        word |= uint64_t(lane_bits(load(a + x) == load(b + x))) << x % 64;
      for (; x < end; ++x) word |= uint64_t(a[x] == b[x]) << x % 64;
      *to++ = word;
    }
  }

  // The cells whose squares may be there by chance. `rings` marks the corner of each constant ring
  // around a pixel that differs from it.
  Mask doubted_cells(const Mask& squares, const Mask& rings) const {
    const int down = ceil_div(height_, kCell), across = ceil_div(width_, kCell);
    Mask specks(down, across), lonely(down, across), aligned(down, across), large(down, across);
    for (int top = 0; top < height_; ++top) {
      for (int word = 0; word < rings.pitch(); ++word) {
        for (uint64_t bits = rings.row(top)[word]; bits; bits &= bits - 1) {
          const int y = top + kSpeck, x = 64 * word + __builtin_ctzll(bits) + kSpeck;
          if (std::isnan(line(y)[x])) continue;  // a hole is no speck
          specks.set(y / kCell, x / kCell);
          if (is_lonely(squares, y, x)) lonely.set(y / kCell, x / kCell);
        }
      }
    }
    if (!specks.any()) return specks;

    for (int y = 0; y < down; ++y)
      for (int x = 0; x < across; ++x)
        if (squares.at(y * kCell, x * kCell)) aligned.set(y, x);
    for (const auto [tall, wide] : kLarge) {
      Mask vouched = aligned;
      vouched.sweep(tall - 1, wide - 1, Both());
      vouched.sweep(-tall - 1, -wide - 1, Either());
      vouched.sweep(1, 1, Either());
      large.merge(vouched, 0, 0, Either());
    }
    for (Mask* near : {&specks, &lonely})
      for (const int reach : {kSpread, -kSpread}) near->sweep(reach, reach, Either());
    large.merge(lonely, 0, 0, FirstOnly());
    specks.merge(large, 0, 0, FirstOnly());
    return specks;
  }

  bool is_lonely(const Mask& squares, int y, int x) const {
    constexpr int kStep = (2 * kLonelySpeck + 1 - kSquare) / 2;
    if (y + kLonelySpeck >= height_) return false;
    for (const auto [down, across] : kRing)
      if (!squares.at(y - kLonelySpeck + down * kStep, x - kLonelySpeck + across * kStep))
        return false;
    return true;
  }

  void copy_row(float* to, const float* from, const uint64_t* inside,
                const uint64_t* doubted) const {
    for (int first = 0; first < width_; first += 64) {
      uint64_t bits = inside[first / 64];
      const unsigned cell = first / kCell;
      for (unsigned cells = doubted[cell / 64] >> cell % 64 & 0xffff; cells && bits;
           cells &= cells - 1)
        bits &= ~(uint64_t(0xf) << kCell * __builtin_ctz(cells));
      if (bits == ~uint64_t(0)) {
        for (int x = first; x < first + 64; x += kLanes) store(to + x, load(from + x));
        continue;
      }
      for (; bits; bits &= bits - 1) {
        const int x = first + __builtin_ctzll(bits);
        to[x] = from[x];
      }
    }
  }

  const float* pixels_;
  const int64_t row_stride_;
  const int height_, width_;
};

void copy_regions(const RegionArgs& a, const Pool& pool) {
  run_workers(pool, a.x.batch * a.x.channels, [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);) {
      const int64_t image = task / a.x.channels, c = task % a.x.channels;
      const Regions regions(pixel<float>(a.x, image, c, 0, 0), a.x.row_stride, int(a.x.height),
                            int(a.x.width));
      regions.copy_to(pixel<float>(a.result, image, c, 0, 0), a.result.row_stride);
    }
  });
}
