// Holding a result to its regions and limits. patchpca/retouch/totals.py defines it.

// One channel. It goes by blocks, which are a cell tall and a word wide.
class Totals {
 public:
  static constexpr int kAround = 6;

  Totals(const ConstrainArgs& a, int64_t plane, bool marching)
      : a_(a),
        x_(pixel<float>(a.x, plane / a.x.channels, plane % a.x.channels, 0, 0)),
        result_(pixel<float>(a.result, plane / a.x.channels, plane % a.x.channels, 0, 0)),
        classes_(a.classes + plane * a.x.height * a.x.width),
        limits_{a.limits[0], a.limits[1]},
        down_(ceil_div<int>(a.x.height, kCell)),
        words_(ceil_div<int>(a.x.width, 64)),
        marching_(marching) {
    Marks free(down_, words_);
    for (int row = 0; row < down_; ++row) {
      for (int word = 0; word < words_; ++word) {
        const auto [some, all] = classes_in(row, word);
        spills_.at(row, word) = some & (limits_.bind() ? kRegion | kGround : kRegion);
        free.at(row, word) = all != kRegion;
      }
    }
    owed_ = spills_.widened(kAround);
    for (int row = 0; row < down_; ++row)
      for (int word = 0; word < words_; ++word) owed_.at(row, word) &= free.at(row, word);
    counted_ = owed_.widened(kAround);
  }

  // Copies and clamps a row of cells, and sums what `give_back` needs of it.
  NOINLINE void hold(int row) const {
    const Limits limits = limits_;
    for (int word = 0; word < words_; ++word) {
      if (counted_.at(row, word)) {
        hold_and_sum(row, word);
      } else if (spills_.at(row, word)) {  // with nothing owed, so all of it is a region
        for_each_line(row, word, [](float* result, const float* x, const uint8_t*) {
          UNROLL for (int i = 0; i < 64; i += kLanes) store(result + i, load(x + i));
        });
      } else if (limits.bind()) {
        for_each_line(row, word, [&](float* result, const float*, const uint8_t*) {
          UNROLL for (int i = 0; i < 64; i += kLanes)
              store(result + i, limits.clamped(load(result + i)));
        });
      }
    }
  }

  // The rows within `kAround` of this one must have been held.
  NOINLINE void give_back(int row) const {
    const Limits limits = limits_;
    for (int word = 0; word < words_; ++word) {
      if (!owed_.at(row, word)) continue;
      float shares[64];
      find_shares(shares, row, word);
      for_each_line(row, word, [&](float* result, const float* x, const uint8_t*) {
        UNROLL for (int i = 0; i < 64; i += kLanes) {
          const Vec held = load(result + i), share = load(shares + i);
          const Vec room = share > 0.0f ? limits.high - held : held - limits.low;
          const Vec given = share * within(lost_by(load(x + i), held), room);
          store(result + i, given != 0.0f ? limits.clamped(held + given) : held);
        }
      });
    }
  }

 private:
  static constexpr float kMostSpills = 4, kSpotsGround = 1.5f;
  enum { kSpill, kLost, kRegions, kKnown, kUp, kDown, kQuantities };
  struct Limits {
    float low, high;
    bool bind() const { return std::isfinite(low) || std::isfinite(high); }
    INLINE Vec clamped(Vec v) const { return at_least(at_most(v, high), low); }
  };

  static INLINE Vec lost_by(Vec x, Vec held) {
    return magnitude(x - held) < std::numeric_limits<float>::infinity() ? x - held : Vec{};
  }

  // How far a pixel may move.
  static INLINE Vec within(Vec lost, Vec room) {
    return at_least(room < magnitude(lost) ? room : magnitude(lost), 0);
  }

  // The bits that some of a block's classes have, and those that all have.
  INLINE std::pair<uint8_t, uint8_t> classes_in(int row, int word) const {
    uint8_t some = 0, all = 255;
    const int count = std::min(int(a_.x.width) - 64 * word, 64);
    auto line = [&](int y) {
      return classes_ + std::min<int64_t>(row * kCell + y, a_.x.height - 1) * a_.x.width +
             64 * word;
    };
    const uint8_t *a = line(0), *b = line(1), *c = line(2), *d = line(3);
    for (int i = 0; i < count; ++i)
      some |= a[i] | b[i] | c[i] | d[i], all &= a[i] & b[i] & c[i] & d[i];
    return {some, all};
  }

  INLINE void hold_and_sum(int row, int word) const {
    const Limits limits = limits_;
    Vec sums[kQuantities][64 / kLanes] = {};
    auto add_line = [&](float* result, const float* pixels, const uint8_t* classes) INLINED {
      prefetch_below(pixels, a_.x.row_stride);
      int32_t kinds[64];
      std::copy_n(classes, 64, kinds);
      UNROLL for (int v = 0; v < 64 / kLanes; ++v) {
        Bits kind;
        std::memcpy(&kind, kinds + v * kLanes, sizeof kind);
        const Bits is_region = kind == int(kRegion);
        const Vec x = load(pixels + v * kLanes), before = load(result + v * kLanes);
        const Vec held = is_region ? x : limits.clamped(before), lost = lost_by(x, held);
        store(result + v * kLanes, held);
        sums[kSpill][v] += kind != 0 ? before - held : Vec{};
        sums[kLost][v] += lost;
        sums[kRegions][v] += is_region ? splat(1) : Vec{};
        sums[kKnown][v] += x == x ? splat(1) : Vec{};
        sums[kUp][v] += within(lost, limits.high - held);
        sums[kDown][v] += within(lost, held - limits.low);
      }
    };
    for_each_line(row, word, add_line);
    UNROLL for (int k = 0; k < kQuantities; ++k) sum_cells(sums_[k].at(row, word), sums[k]);
  }

  INLINE void find_shares(float* shares, int row, int word) const {
    float sums[kQuantities][kWordCells], owed[kWordCells];
    for (int k = 0; k < kQuantities; ++k) sums_[k].around<kAround>(sums[k], row, word);
    for (int i = 0; i < kWordCells; i += kLanes) {
      auto sum = GET(k) { return load(sums[k] + i); };
      const Vec bound = kMostSpills * sum(kSpill), lost = sum(kLost);
      const Vec raised = lost < at_most(bound, 0) ? at_most(bound, 0) : lost;
      const Vec bounded = raised > at_least(bound, 0) ? at_least(bound, 0) : raised;
      const Bits are_spots = sum(kRegions) > kSpotsGround * (sum(kKnown) - sum(kRegions));
      const Vec amount = sum(kRegions) > 0.0f ? (are_spots ? lost : bounded) : sum(kSpill);
      const Vec room = amount > 0.0f ? sum(kUp) : sum(kDown);
      store(owed + i, room > 0.0f ? at_least(at_most(amount / room, 1), -1) : Vec{});
    }
    repeat_cells(shares, owed);
  }

  // A partial word is copied, and filled out with pixels that take no part.
  template <class Visit>
  INLINE void for_each_line(int row, int word, Visit visit) const {
    const int left = 64 * word, count = std::min(int(a_.x.width) - left, 64);
    float whole_result[64], whole_x[64];
    uint8_t whole_classes[64];
    if (count < 64) {
      std::fill_n(whole_result, 64, 0.0f);
      std::fill_n(whole_x, 64, std::numeric_limits<float>::quiet_NaN());
      std::fill_n(whole_classes, 64, 0);
    }
    for (int64_t y = row * kCell; y < std::min<int64_t>((row + 1) * kCell, a_.x.height); ++y) {
      float* result = result_ + y * a_.result.row_stride + left;
      const float* x = x_ + y * a_.x.row_stride + left;
      const uint8_t* classes = classes_ + y * a_.x.width + left;
      prefetch_below(result, a_.result.row_stride);
      if (count == 64) {
        visit(result, x, classes);
        continue;
      }
      std::copy_n(result, count, whole_result);
      std::copy_n(x, count, whole_x);
      std::copy_n(classes, count, whole_classes);
      visit(whole_result, whole_x, whole_classes);
      std::copy_n(whole_result, count, result);
    }
  }

  Cells<Sum> room() const { return {down_, words_, marching_}; }

  const ConstrainArgs& a_;
  const float* const x_;
  float* const result_;
  const uint8_t* const classes_;
  const Limits limits_;
  const int down_, words_;
  const bool marching_;
  const Cells<Sum> sums_[kQuantities] = {room(), room(), room(), room(), room(), room()};
  // The blocks that may spill, those near them that are not all region, and those near these.
  Marks spills_{down_, words_}, owed_{0, 0}, counted_{0, 0};
};

void constrain(const ConstrainArgs& a, const Pool& pool) {
  const int64_t planes = a.x.batch * a.x.channels;
  const int down = ceil_div<int>(a.x.height, kCell);
  if (planes >= pool.threads || down < 64) {
    // A thread takes a plane, and gives back to its rows while they are still in the cache.
    return run_workers(pool, planes, [&](Tasks& tasks) {
      for (int64_t plane; tasks.take(plane);) {
        const Totals totals(a, plane, true);
        for (int row = 0; row < down + Totals::kAround; ++row) {
          if (row < down) totals.hold(row);
          if (row >= Totals::kAround) totals.give_back(row - Totals::kAround);
        }
      }
    });
  }
  for (int64_t plane = 0; plane < planes; ++plane) {
    const Totals totals(a, plane, false);
    for (const auto step : {&Totals::hold, &Totals::give_back}) {
      run_workers(pool, down, [&](Tasks& tasks) {
        for (int64_t row; tasks.take(row);) (totals.*step)(int(row));
      });
    }
  }
}
