// A number for each cell of 4×4 pixels, and the merging of the cells around each.

#define INLINED __attribute__((always_inline))  // for a lambda

// A word of a mask spans this many cells, and nothing looks further to the side.
constexpr int kWordCells = 64 / kCell;
constexpr uint64_t kCellCorners = 0x1111111111111111;

struct Sum {
  static constexpr float kNothing = 0;
  INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
};
struct Highest {
  static constexpr float kNothing = -std::numeric_limits<float>::infinity();
  INLINE Vec operator()(Vec a, Vec b) const { return a > b ? a : b; }
};

// Which words of each row of cells hold anything, so that work elsewhere can be skipped.
class Marks {
 public:
  Marks(int down, int words) : down_(down), words_(words), marks_(int64_t(down) * (words + 2)) {}

  uint8_t& at(int row, int word) { return marks_[int64_t(row) * (words_ + 2) + word + 1]; }
  bool at(int row, int word) const { return marks_[int64_t(row) * (words_ + 2) + word + 1]; }

  // The words that may lie within `reach` cells of a marked one.
  Marks widened(int reach) const {
    Marks found(down_, words_);
    for (int word = 0; word < words_; ++word) {
      for (int row = 0, done = 0; row < down_; ++row) {
        if (!(at(row, word - 1) || at(row, word) || at(row, word + 1))) continue;
        for (done = std::max(done, row - reach); done < std::min(row + reach + 1, down_); ++done)
          found.at(done, word) = true;
      }
    }
    return found;
  }

 private:
  int down_, words_;
  std::vector<uint8_t> marks_;
};

template <class Merge>
class Cells {
 public:
  // If `marching`, it holds only the latest rows: enough for `around`. Each must be written in
  // turn.
  Cells(int down, int words, bool marching = true)
      : down_(down),
        kept_(marching ? 2 * kWordCells - 1 : -1),
        pitch_((words + 2) * kWordCells),
        cells_((marching ? kept_ + 1 : down) * pitch_, false) {
    std::fill_n(&cells_[0], (marching ? kept_ + 1 : down) * pitch_, Merge::kNothing);
  }

  float* at(int row, int word) const {
    return cells_ + (row & kept_) * pitch_ + (word + 1) * kWordCells;
  }
  INLINE float* cleared(int row, int word) const {
    return std::fill_n(at(row, word), kWordCells, Merge::kNothing) - kWordCells;
  }

  // Merges each cell of a word with all that lie within `Reach` of it.
  template <int Reach>
  NOINLINE void around(float* to, int row, int word) const {
    static_assert(Reach < kWordCells);
    constexpr int kCount = (kWordCells + 2 * Reach + kLanes - 1) / kLanes;
    constexpr int kFirst = (kCount * kLanes - kWordCells) / 2;  // cells before the word's own
    const Merge merged;
    Vec sums[kCount];
    UNROLL for (Vec& sum : sums) sum = splat(Merge::kNothing);
    for (int y = std::max(row - Reach, 0); y < std::min(row + Reach + 1, down_); ++y)
      UNROLL for (int v = 0; v < kCount; ++v) sums[v] =
          merged(sums[v], load(at(y, word) - kFirst + v * kLanes));
    float columns[kCount * kLanes];
    UNROLL for (int v = 0; v < kCount; ++v) store(columns + v * kLanes, sums[v]);
    UNROLL for (int x = 0; x < kWordCells; x += kLanes) {
      const float* from = columns + kFirst + x;
      Vec left = load(from), right = splat(Merge::kNothing);
      UNROLL for (int step = 1; step <= Reach; ++step) {
        left = merged(left, load(from - step));
        right = merged(right, load(from + step));
      }
      store(to + x, merged(left, right));
    }
  }

 private:
  const int down_, kept_;
  const int64_t pitch_;
  const Buffer cells_;
};

// Gives each pixel of a word the value of its cell.
INLINE void repeat_cells(float* __restrict pixels, const float* __restrict cells) {
  for (int x = 0; x < kWordCells; ++x)
    UNROLL for (int i = 0; i < kCell; ++i) pixels[kCell * x + i] = cells[x];
}

// The sum of each two neighbouring lanes of `a`, and then of `b`.
template <size_t... Lane>
INLINE Vec sum_pairs(Vec a, Vec b, std::index_sequence<Lane...>) {
  return Vec{(2 * Lane < kLanes ? a : b)[2 * Lane % kLanes]...} +
         Vec{(2 * Lane < kLanes ? a : b)[2 * Lane % kLanes + 1]...};
}

// The sum of each cell of a word, from the sums down its columns.
INLINE void sum_cells(float* cells, const Vec* columns) {
  static_assert(kCell == 4);
  constexpr std::make_index_sequence<kLanes> kAll;
  UNROLL for (int x = 0; x < kWordCells; x += kLanes, columns += kCell)
      store(cells + x, sum_pairs(sum_pairs(columns[0], columns[1], kAll),
                                 sum_pairs(columns[2], columns[3], kAll), kAll));
}

// The pixels of a word whose cells are above `most`.
INLINE uint64_t above(const float* cells, float most) {
  uint64_t bits = 0;
  UNROLL for (int x = 0; x < kWordCells; x += kLanes) bits |=
      uint64_t(lane_bits(load(cells + x) > most)) << x;
  bits = (bits | bits << 24) & 0x000000ff000000ff;
  bits = (bits | bits << 12) & 0x000f000f000f000f;
  bits = (bits | bits << 6) & 0x0303030303030303;
  return ((bits | bits << 3) & kCellCorners) * 15;
}

// Asks for the word that lies a cell below this one. The processor does not foresee these steps.
INLINE void prefetch_below(const float* word, int64_t row_stride) {
  UNROLL for (int x = 0; x < 64; x += 16) __builtin_prefetch(word + kCell * row_stride + x);
}
