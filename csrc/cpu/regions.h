// Finding the constant regions of an image. patchpca/retouch/regions.py defines them.

constexpr int kRegionReach = 80;

// A band of rows of one channel. It goes by blocks, which are a cell tall and a word wide.
class Regions {
 public:
  Regions(const ClassifyArgs& a, int64_t plane, int top, int height)
      : a_(a),
        pixels_(pixel<float>(a.x, plane / a.x.channels, plane % a.x.channels, top, 0)),
        sigma_(pixel<float>(a.sigma, plane / a.x.channels, plane % a.x.channels, top, 0)),
        height_(height),
        width_(int(a.x.width)),
        down_(ceil_div(height_, kCell)),
        words_(ceil_div(width_, 64)) {}

  // Writes the rows from `first` to `end`. `classes` is where row 0 would be.
  void classify(uint8_t* classes, int first, int end) const {
    Mask as_right = empty(), as_below = empty();
    for (int y = 0; y < height_; ++y) {
      for (int word = 0, x = 0; word < words_; ++word, x += 64) {
        as_right.row(y)[word] = equal(line(y) + x, line(y) + x + 1, width_ - 1 - x);
        if (y + 1 < height_)
          as_below.row(y)[word] = equal(line(y) + x, line(y + 1) + x, width_ - x);
      }
    }
    // Constant shapes are made of these overlapping 2×2 squares, marked at their corners.
    Mask& smallest = as_below;
    for (const int down : {0, 1}) smallest.merge(as_right, down, 0, Both());
    Mask squares = starts(smallest, kSquare, kSquare), large = empty();
    if (!squares.any()) {
      std::fill(classes + int64_t(first) * width_, classes + int64_t(end) * width_, 0);
      return;
    }
    for (const auto& [tall, wide] : kLarge) {
      Mask within = squares;
      within.sweep(tall - kSquare, wide - kSquare, Both(), kSquare - 1);
      within.sweep(kSquare - tall, kSquare - wide, Either(), kSquare - 1);
      large.merge(within, 0, 0, Either());
    }
    for (Mask* shapes : {&squares, &large}) shapes->sweep(1 - kSquare, 1 - kSquare, Either());

    const Mask ground = ground_near(squares);
    Mask regions = ground;
    const bool has_specks = remove_among_specks(regions, smallest, as_right, kSpeck);
    remove_frayed(regions, ground, squares);
    regions.merge(large, 0, 0, Either());
    if (has_specks) remove_among_specks(regions, smallest, as_right, kLonelySpeck);
    for (int y = first; y < end; ++y)
      write_row(classes + int64_t(y) * width_, ground.row(y), regions.row(y));
  }

 private:
  static constexpr int kSquare = 9, kNear = 12, kBeside = 4;
  static constexpr int kSpeck = 5, kLonelySpeck = 17, kManySpecks = 8, kFraying = 6;
  static constexpr float kSmallStep = 4, kTinyStep = 0.5f;
  static constexpr std::pair<int, int> kLarge[] = {{33, 33}, {17, 65}, {65, 17}};

  const float* line(int64_t y) const { return pixels_ + y * a_.x.row_stride; }
  // A last, partial row of cells is filled out with zeros.
  Mask empty() const { return Mask(down_ * kCell, width_); }

  int end_of(int row) const { return std::min((row + 1) * kCell, height_); }

  template <class Merge>
  static INLINE uint64_t in_block(const Mask& mask, int row, int word, Merge merged) {
    auto bits = [&](int y) { return mask.row(row * kCell + y)[word]; };
    return merged(merged(bits(0), bits(1)), merged(bits(2), bits(3)));
  }

  Marks blocks_of(const Mask& mask) const {
    Marks marks(down_, words_);
    for (int row = 0; row < down_; ++row)
      for (int word = 0; word < words_; ++word)
        marks.at(row, word) = in_block(mask, row, word, Either()) != 0;
    return marks;
  }

  // Calls `fill` for each block, and `use` once all within `reach` of it have been filled.
  template <class Fill, class Use>
  INLINE void march(int reach, Fill fill, Use use) const {
    for (int row = 0; row < down_ + reach; ++row) {
      for (int word = 0; word < words_ && row < down_; ++word) fill(row, word);
      for (int word = 0; word < words_ && row >= reach; ++word) use(row - reach, word);
    }
  }

  // The bits from `first` to `end` of a word. `holds` gets a function that reads from an array.
  template <class Holds>
  static INLINE uint64_t bits_where(int first, int end, Holds holds) {
    auto from = [&](int x) INLINED {
      return uint64_t(
                 lane_bits(holds([x](const float* values) INLINED { return load(values + x); })))
             << x;
    };
    uint64_t word = 0;
    if (first == 0 && end >= 64) {
      UNROLL for (int x = 0; x < 64; x += kLanes) word |= from(x);
    } else if ((end = std::min(end, 64)) - first >= kLanes) {
      for (int x = first; x < end; x += kLanes) word |= from(std::min(x, end - kLanes));
    } else {
      for (int x = first; x < end; ++x)
        word |=
            uint64_t(holds([x](const float* values) INLINED { return splat(values[x]); })[0] & 1)
            << x;
    }
    return word;
  }

  static INLINE uint64_t equal(const float* a, const float* b, int count) {
    return bits_where(0, count, [&](auto read) INLINED { return read(a) == read(b); });
  }

  // How many bits each cell of a word has in these rows.
  static INLINE void count_bits(float* cells, const uint64_t (&rows)[kCell]) {
    uint64_t pairs[2] = {};  // four bits hold the count of two rows
    UNROLL for (int y = 0; y < kCell; ++y) {
      const uint64_t twos = rows[y] - (rows[y] >> 1 & 0x5555555555555555);
      pairs[y / 2] += (twos & 0x3333333333333333) + (twos >> 2 & 0x3333333333333333);
    }
    Bits lanes;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    UNROLL for (int x = 0; x < kWordCells; x += kLanes) {
      Bits counts = {};
      for (const uint64_t pair : pairs) {
        const Bits halves = lanes + x < 8 ? Bits{} + int32_t(pair) : Bits{} + int32_t(pair >> 32);
        counts += halves >> ((lanes + x) & 7) * kCell & 15;
      }
      store(cells + x, __builtin_convertvector(counts, Vec));
    }
  }

  static Mask starts(Mask smallest, int height, int width) {
    smallest.sweep(height - 2, width - 2, Both());
    return smallest;
  }

  NOINLINE Mask ground_near(const Mask& squares) const {
    const Cells<Highest> values(down_, words_), negated(down_, words_);
    Marks open = blocks_of(squares).widened(kNear);
    for (int row = 0; row < down_; ++row)
      for (int word = 0; word < words_; ++word)
        open.at(row, word) &= ~in_block(squares, row, word, Both()) != 0;
    const Marks needed = open.widened(kNear);
    Mask ground = squares;
    auto fill = [&](int row, int word) {
      if (!needed.at(row, word)) return;
      const float* from = line(row * kCell) + 64 * word;
      prefetch_below(from, a_.x.row_stride);
      float *to = values.cleared(row, word), *to_negated = negated.cleared(row, word);
      for (uint64_t bits = squares.row(row * kCell)[word] & kCellCorners; bits; bits &= bits - 1) {
        const unsigned x = __builtin_ctzll(bits);
        to[x / kCell] = from[x], to_negated[x / kCell] = -from[x];
      }
    };
    march(kNear, fill, [&](int row, int word) {
      if (!open.at(row, word)) return;
      float cells[kWordCells], highest[64], negated_lowest[64];
      values.around<kNear>(cells, row, word);
      repeat_cells(highest, cells);
      negated.around<kNear>(cells, row, word);
      repeat_cells(negated_lowest, cells);
      for (int y = row * kCell; y < end_of(row); ++y) {
        const float* own = line(y) + 64 * word;
        prefetch_below(own, a_.x.row_stride);
        ground.row(y)[word] |= bits_where(0, width_ - 64 * word, [&](auto read) INLINED {
          return (read(own) == read(highest)) | (-read(own) == read(negated_lowest));
        });
      }
    });
    return ground;
  }

  // Returns whether there are any specks. A lonely one is among them.
  NOINLINE bool remove_among_specks(Mask& regions, const Mask& smallest, const Mask& as_right,
                                    int side) const {
    const int half = side / 2;
    Mask wide = starts(smallest, half, side), tall = starts(smallest, side, half);
    wide.merge(wide, half + 1, 0, Both());
    wide.merge(tall, 0, 0, Both());
    wide.merge(tall, 0, half + 1, Both());
    Mask& specks = wide;
    specks.merge(specks, -half, -half, Second());
    specks.merge(as_right, 0, 0, FirstOnly());
    if (!specks.any()) return false;

    const Cells<Sum> counts(down_, words_);
    const Marks near = blocks_of(specks).widened(kNear);
    auto fill = [&](int row, int word) {
      float* cells = counts.cleared(row, word);
      if (!in_block(specks, row, word, Either())) return;
      for (int y = row * kCell; y < end_of(row); ++y) {
        for (uint64_t bits = specks.row(y)[word]; bits; bits &= bits - 1) {
          const unsigned x = __builtin_ctzll(bits);
          cells[x / kCell] += !std::isnan(line(y)[64 * word + x]);
        }
      }
    };
    march(kNear, fill, [&](int row, int word) {
      if (!near.at(row, word) || !in_block(regions, row, word, Either())) return;
      float cells[kWordCells];
      counts.around<kNear>(cells, row, word);
      const uint64_t many = above(cells, kManySpecks - 1);
      for (int y = row * kCell; y < end_of(row); ++y) regions.row(y)[word] &= ~many;
    });
    return true;
  }

  NOINLINE void remove_frayed(Mask& regions, const Mask& ground, const Mask& squares) const {
    Mask slivers = regions;
    slivers.merge(squares, 0, 0, FirstOnly());
    const Marks marks = blocks_of(slivers), beside = marks.widened(kBeside);
    const Cells<Sum> excess(down_, words_);
    auto fill = [&](int row, int word) {
      if (!beside.at(row, word)) return;
      uint64_t loose[kCell] = {}, frays[kCell] = {};
      for (int y = row * kCell; y < end_of(row); ++y) {
        loose[y % kCell] = ground.row(y)[word] ^ squares.row(y)[word];
        prefetch_below(line(y) + 64 * word, a_.x.row_stride);
        frays[y % kCell] = frayed(ground, y, word);
      }
      float counts[kWordCells], *cells = excess.at(row, word);
      count_bits(counts, loose);
      count_bits(cells, frays);
      for (int x = 0; x < kWordCells; ++x) cells[x] = kFraying * cells[x] - counts[x];
    };
    march(kBeside, fill, [&](int row, int word) {
      if (!marks.at(row, word)) return;
      float cells[kWordCells];
      excess.around<kBeside>(cells, row, word);
      const uint64_t noisy = above(cells, 0);
      for (int y = row * kCell; y < end_of(row); ++y)
        regions.row(y)[word] &= ~(noisy & slivers.row(y)[word]);
    });
  }

  INLINE uint64_t frayed(const Mask& ground, int y, int word) const {
    // Where the ground ends towards each neighbour.
    const uint64_t *bits = ground.row(y) + word, own = *bits;
    const uint64_t right = own ^ (own >> 1 | bits[1] << 63);
    const uint64_t below = y + 1 < height_ ? own ^ bits[ground.pitch()] : 0;
    if (!(right | below)) return 0;
    const uint64_t before = own ^ (own << 1 | (word ? bits[-1] >> 63 : own & 1));
    const uint64_t above = y > 0 ? own ^ bits[-ground.pitch()] : 0;

    const int left = 64 * word, count = width_ - left;
    const float* sigma = sigma_ + y * a_.sigma.row_stride + left * a_.sigma.col_stride;
    float sigmas[64];
    if (a_.sigma.col_stride == 0)
      UNROLL for (int x = 0; x < 64; x += kLanes) store(sigmas + x, splat(*sigma));
    else
      for (int x = 0; x < std::min(count, 64); ++x) sigmas[x] = sigma[x * a_.sigma.col_stride];
    const float* at = line(y) + left;
    // Those of the `edges` from `first` to `end` whose step to the pixel so far away is below
    // `most`.
    auto with_step = [&](uint64_t edges, int first, int end, int64_t away, float most) INLINED {
      return !edges ? 0 : edges & bits_where(first, end, [&](auto read) INLINED {
                            return magnitude(read(at) - read(at + away)) < most * read(sigmas);
                          });
    };
    const int64_t down = a_.x.row_stride;
    const uint64_t across = with_step(right & before, 0, count - 1, 1, kSmallStep);
    const uint64_t upright = with_step(below & above, 0, count, down, kSmallStep);
    return with_step(across, word == 0, count, -1, kSmallStep) |
           with_step(upright, 0, count, -down, kSmallStep) |
           with_step(right, 0, count - 1, 1, kTinyStep) |
           with_step(below, 0, count, down, kTinyStep);
  }

  void write_row(uint8_t* to, const uint64_t* ground, const uint64_t* regions) const {
    auto bytes = [](uint64_t bits) {  // of the lowest eight
      constexpr uint64_t kOnes = 0x0101010101010101;
      return (((bits & 255) * kOnes & 0x8040201008040201) + 127 * kOnes) >> 7 & kOnes;
    };
    for (int word = 0, x = 0; word < words_; ++word, x += 64) {
      uint64_t classes[8] = {};
      if (!~regions[word])
        std::memset(classes, kRegion, 64);
      else if (ground[word])
        for (int i = 0; i < 8; ++i)
          classes[i] = bytes(ground[word] >> 8 * i) + bytes(regions[word] >> 8 * i);
      width_ - x >= 64 ? std::memcpy(to + x, classes, 64)
                       : std::memcpy(to + x, classes, width_ - x);
    }
  }

  const ClassifyArgs& a_;
  const float *pixels_, *sigma_;
  const int height_, width_, down_, words_;
};

// Calls `visit(plane, first, end)` for bands of rows that start at whole cells. Only spare threads
// make more than one band of a plane, since each takes a margin around it.
template <class Visit>
void for_each_band(const Pixels& p, const Pool& pool, Visit visit) {
  const int64_t planes = p.batch * p.channels;
  if (!planes) return;
  const int64_t bands =
      std::clamp<int64_t>(p.height / kRegionReach, 1, ceil_div<int64_t>(pool.threads, planes));
  const int64_t rows = ceil_div<int64_t>(p.height, bands * kCell) * kCell;
  run_workers(pool, planes * bands, [&](Tasks& tasks) {
    for (int64_t task; tasks.take(task);)
      if (const int64_t first = task % bands * rows; first < p.height)
        visit(task / bands, int(first), int(std::min(first + rows, p.height)));
  });
}

void classify(const ClassifyArgs& a, const Pool& pool) {
  for_each_band(a.x, pool, [&](int64_t plane, int first, int end) {
    const int top = std::max(first - kRegionReach, 0);
    const Regions band(a, plane, top, std::min(end + kRegionReach, int(a.x.height)) - top);
    band.classify(a.classes + (plane * a.x.height + top) * a.x.width, first - top, end - top);
  });
}
