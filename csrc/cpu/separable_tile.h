// A tile of patches on its way from pixels to coefficients, and the gradient on its way back.
//
// Cells and patches are numbered as in separable.h. The last patch of each row wraps around, so its
// coefficients must be given a gradient of zero.

// One tile's patches, of those that `GradientArgs` cuts an image into.
struct PatchTile {
  int64_t image;
  int top, left, rows, cols;

  PatchTile(const GradientArgs& a, int64_t index) : image(index / (a.down * a.across)) {
    const int64_t band = index / a.across % a.down, column = index % a.across;
    top = int(a.patch_rows() * band / a.down), left = int(a.patch_cols() * column / a.across);
    rows = int(a.patch_rows() * (band + 1) / a.down) - top;
    cols = int(a.patch_cols() * (column + 1) / a.across) - left;
  }

  int pitch() const { return cols + 1; }

  // Room for any tile: the pixels of a row, the rows, and the cells that its strips reach.
  static int line(const GradientArgs& a) { return kCell * ceil_div(widest(a), kLanes) * kLanes; }
  static int lines(const GradientArgs& a) {
    return kCell * int(ceil_div<int64_t>(a.patch_rows(), a.down) + 1);
  }
  static int cells(const GradientArgs& a) {
    return (ceil_div(lines(a) / kCell * widest(a) + kStrip + 1, 16) | 1) * 16;  // odd, as in `Ring`
  }

 private:
  static int widest(const GradientArgs& a) {
    return int(ceil_div<int64_t>(a.patch_cols(), a.across)) + 1;
  }
};

INLINE float lane_sum(const float* vector) {
  return std::accumulate(vector, vector + kLanes, 0.0f);
}

// The coefficients basis · (mix · patch) · basisᵀ of an image's patches, and the gradients in each
// of those factors. A vector's 64 coefficients run down the columns.
class Projection {
 public:
  struct Wanted {
    bool pixels;  // which `finish_row` needs
    bool basis;
  };

  // If `centres`, a patch is taken without its mean, which shows only in the basis's gradient.
  Projection(const GradientArgs& a, const Source& in, const float* basis, Wanted wanted,
             bool centres)
      : channels_(int(in.channels)),
        line_(PatchTile::line(a)),
        cells_(PatchTile::cells(a)),
        basis_(basis),
        wanted_(wanted),
        centres_(centres),
        columns_(in),
        pixels_(int64_t(channels_ + 1) * line_),
        lines_(int64_t(channels_) * line_ + kLanes),
        phases_(int64_t(channels_) * kCell * kCell * cells_),
        halves_(wanted.pixels ? halves_size() : 0, false) {}

  NOINLINE void read(const PatchTile& tile, const float* mix) {
    image_ = tile.image, top_ = int64_t(tile.top) * kCell, pitch_ = tile.pitch();
    columns_.start_at(int64_t(tile.left) * kCell, kCell * pitch_);
    float* mixed = pixels_ + int64_t(channels_) * line_;
    for (int y = 0; y < kCell * (tile.rows + 1); ++y) {
      const float* pixels = row(y);
      for (int c = 0; c < channels_; ++c) {
        mix_lines(mixed, mix + c * channels_, pixels, channels_, line_, kCell * pitch_);
        split_cells(phases(c, y), cells_, mixed, ceil_div(pitch_, kLanes) * kLanes);
      }
    }
    if (wanted_.pixels) std::fill_n(&halves_[0], halves_size(), 0.0f);
  }

  // Row `y` of the tile as it is in the image, a line for each channel.
  const float* row(int y) {
    for (int c = 0; c < channels_; ++c)
      columns_.read(pixels_ + int64_t(c) * line_, image_, c, top_ + y);
    return pixels_;
  }

  // Hands the coefficients of the vector of patches from `first` to `put(j, value)`, for j from 1.
  template <class Put>
  INLINE void analyse(int c, int first, Put put) const {
    Vec half[kSide][kSide];
    NO_UNROLL for (int y = 0; y < kSide; ++y) {
      const float* from = phases(c, y) + first;
      basis_.analyse(
          GET(x) { return load(from + x % kCell * cells_ + x / kCell); },
          PUT(across, value) { half[across][y] = value; });
    }
    NO_UNROLL for (int across = 0; across < kSide; ++across) {
      basis_.analyse(
          GET(y) { return half[across][y]; },
          PUT(down, value) {
            if (down || across) put(across * kSide + down, value);
          });
    }
  }

  // Takes the gradient in those coefficients, of which the first is zero.
  NOINLINE void pull_back(int c, int first, const float* gradient) {
    if (wanted_.basis) add_to_basis(c, first, gradient);
    if (!wanted_.pixels) return;
    Vec half[kSide][kSide];
    NO_UNROLL for (int across = 0; across < kSide; ++across) {
      basis_.synthesise(
          GET(down) { return load(gradient + (across * kSide + down) * kLanes); },
          PUT(y, value) { half[y][across] = value; });
    }
    const int cells = cells_;
    NO_UNROLL for (int y = 0; y < kSide; ++y) {
      float* to = halves(c, y) + first;
      basis_.synthesise(
          GET(across) { return half[y][across]; }, PUT(x, value) { add(to + x * cells, value); });
    }
  }

  // The gradient in row `y` of the mixed pixels. Adds to that in `mix` too, unless it is null.
  NOINLINE const float* finish_row(int y, float* of_mix) {
    float* lines = lines_ + kLanes;
    for (int c = 0; c < channels_; ++c)
      join_cells(lines + int64_t(c) * line_ - kCell, halves(c, y) - 1, cells_,
                 ceil_div(pitch_, kLanes) * kLanes + 1);
    if (!of_mix) return lines;
    const float* pixels = row(y);
    for (int64_t i = 0; i < int64_t(channels_) * channels_; ++i) {
      const float* line = lines + i / channels_ * line_;
      of_mix[i] +=
          std::inner_product(line, line + kCell * pitch_, pixels + i % channels_ * line_, 0.0f);
    }
    return lines;
  }

  void finish_basis(float* to) const {
    for (int i = 0; i < kSide * kCell; ++i) to[i] = lane_sum(of_basis_ + i * kLanes);
  }

 private:
  int64_t halves_size() const { return int64_t(channels_) * kCell * kSide * cells_ + kLanes; }

  // Row `y` of the tile: each of a cell's 4 pixels, or each of a patch's 8, `cells_` apart.
  INLINE float* phases(int c, int y) const {
    return phases_ + int64_t(c * kCell + y % kCell) * kCell * cells_ + y / kCell * pitch_;
  }
  INLINE float* halves(int c, int y) const {
    return halves_ + kLanes + int64_t(c * kCell + y % kCell) * kSide * cells_ + y / kCell * pitch_;
  }

  NOINLINE void add_to_basis(int c, int first, const float* gradient) {
    Vec patch[kPatchPixels], mean{};  // down the columns
    const Vec corner = centres_ ? load(phases(c, 0) + first) : Vec{};
    for (int y = 0; y < kSide; ++y) {
      UNROLL for (int x = 0; x < kSide; ++x) mean += patch[x * kSide + y] =
          load(phases(c, y) + first + x % kCell * cells_ + x / kCell) - corner;
    }
    for (int i = 0; centres_ && i < kPatchPixels; ++i) patch[i] -= mean * (1.0f / kPatchPixels);

    // The basis acts along both axes. For the gradient along one, it is applied along the other.
    for (const int own : {1, kSide}) {
      const int other = kSide / own;
      Vec half[kSide][kSide];
      NO_UNROLL for (int i = 0; i < kSide; ++i) {
        basis_.analyse(
            GET(j) { return patch[i * own + j * other]; }, PUT(l, value) { half[l][i] = value; });
      }
      NO_UNROLL for (int j = 0; j < kCell; ++j) {
        Vec sums[kSide] = {};
        UNROLL for (int l = 0; l < kSide; ++l) {
          const Vec a = half[l][j], b = half[l][kSide - 1 - j];
          UNROLL for (int k = 0; k < kSide; ++k) sums[k] +=
              load(gradient + (k * own + l * other) * kLanes) * (k % 2 ? a - b : a + b);
        }
        UNROLL for (int k = 0; k < kSide; ++k) add(of_basis_ + (k * kCell + j) * kLanes, sums[k]);
      }
    }
  }

  const int channels_, line_, cells_;
  const MirroredBasis basis_;
  const Wanted wanted_;
  const bool centres_;
  Columns columns_;
  Buffer pixels_, lines_, phases_, halves_, of_basis_{kSide * kCell * kLanes};
  int64_t image_ = 0, top_ = 0;
  int pitch_ = 0;
};
