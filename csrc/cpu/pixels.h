// The passes on each side of the model, on pixels in the caller's own type and layout.

constexpr int kChunkRows = kSurveyBox, kChunkCols = 16 * kSurveyBox, kStripRows = 2 * kFlatStep;

struct Chunk {
  int64_t image;
  int top, left, rows, cols;
};

// Calls `make(T{})` once on each thread, with T the pixels' type, and its result on each chunk.
template <class Make>
void for_each_chunk(const Pixels& p, const Pool& pool, Make make) {
  const int64_t down = ceil_div<int64_t>(p.height, kChunkRows);
  const int64_t across = ceil_div<int64_t>(p.width, kChunkCols);
  auto run = [&](auto type) {
    run_workers(pool, p.batch * down * across, [&](Tasks& tasks) {
      auto body = make(type);
      for (int64_t task; tasks.take(task);) {
        const int top = int(task / across % down) * kChunkRows;
        const int left = int(task % across) * kChunkCols;
        body(Chunk{task / across / down, top, left, std::min(kChunkRows, int(p.height) - top),
                   std::min(kChunkCols, int(p.width) - left)});
      }
    });
  };
  if (p.type == kUint8) run(uint8_t{});
  if (p.type == kUint16) run(uint16_t{});
  if (p.type == kInt16) run(int16_t{});
  if (p.type == kFloat32) run(float{});
}

template <class T>
INLINE T* pixel(const Pixels& p, int64_t image, int64_t channel, int64_t y, int64_t x) {
  return static_cast<T*>(p.data) + p.offset(image, channel, y, x);
}

INLINE bool is_packed_rgb(const Pixels& p) {
  return p.channels == 3 && p.channel_stride == 1 && p.col_stride == 3;
}

// Row `y` of a chunk as floats, with `pitch` between its channels.
template <class T>
NOINLINE void read_row(float* __restrict to, int64_t pitch, const Pixels& p, const Chunk& chunk,
                       int y) {
  const T* __restrict from = pixel<T>(p, chunk.image, 0, y, chunk.left);
  const int count = chunk.cols;
  if (is_packed_rgb(p)) {
    INDEPENDENT for (int x = 0; x < count; ++x) {
      UNROLL for (int c = 0; c < 3; ++c) to[c * pitch + x] = from[3 * x + c];
    }
    return;
  }
  const int64_t step = p.col_stride;
  for (int64_t c = 0; c < p.channels; ++c, to += pitch, from += p.channel_stride) {
    if (step == 1) {
      for (int x = 0; x < count; ++x) to[x] = from[x];
    } else {
      for (int x = 0; x < count; ++x) to[x] = from[x * step];
    }
  }
}

// The reverse, from values that the type can hold.
template <class T>
NOINLINE void write_row(const Pixels& p, const Chunk& chunk, int y, const float* __restrict from,
                        int64_t pitch) {
  T* __restrict to = pixel<T>(p, chunk.image, 0, y, chunk.left);
  const int count = chunk.cols;
  if (is_packed_rgb(p)) {
    for (int x = 0; x < count; ++x) {
      UNROLL for (int c = 0; c < 3; ++c) to[3 * x + c] = T(from[c * pitch + x]);
    }
    return;
  }
  const int64_t step = p.col_stride;
  for (int64_t c = 0; c < p.channels; ++c, from += pitch, to += p.channel_stride) {
    if (step == 1) {
      for (int x = 0; x < count; ++x) to[x] = T(from[x]);
    } else {
      for (int x = 0; x < count; ++x) to[x * step] = T(from[x]);
    }
  }
}

INLINE bool has_hole(const float* from, int64_t count, int64_t step) {
  int found = 0;
  if (step == 1) {
    for (int64_t i = 0; i < count; ++i) found |= !(std::abs(from[i]) < kLargestValue);
  } else {
    for (int64_t i = 0; i < count; ++i) found |= !(std::abs(from[i * step]) < kLargestValue);
  }
  return found;
}

bool has_hole(const Pixels& p, const Chunk& box) {
  const bool packed = p.channel_stride == 1 && p.col_stride == p.channels;
  for (int c = 0; c < (packed ? 1 : p.channels); ++c) {
    for (int y = box.top; y < box.top + box.rows; ++y) {
      const float* row = pixel<float>(p, box.image, c, y, box.left);
      if (packed ? has_hole(row, box.cols * p.channels, 1) : has_hole(row, box.cols, p.col_stride))
        return true;
    }
  }
  return false;
}

template <class T>
bool has_colour(const Pixels& p, const Chunk& box) {
  for (int y = box.top; y < box.top + box.rows; ++y) {
    for (int c = 1; c < p.channels; ++c) {
      const T* first = pixel<T>(p, box.image, 0, y, box.left);
      for (int x = 0; x < box.cols; ++x, first += p.col_stride) {
        const T a = *first, b = first[c * p.channel_stride];
        if (a != b && (a == a || b == b)) return true;
      }
    }
  }
  return false;
}

template <class T>
bool has_flat_square(const Pixels& p, const Chunk& box) {
  const int bottom = std::min(box.top + box.rows, int(p.height) - kFlatSide + 1);
  const int right = std::min(box.left + box.cols, int(p.width) - kFlatSide + 1);
  const int64_t step = p.col_stride;
  auto is_flat = [&](const T* corner) {
    for (int y = 0; y < kFlatSide; ++y)
      for (int x = 0; x < kFlatSide; ++x)
        if (corner[y * p.row_stride + x * step] != *corner) return false;
    return true;
  };
  for (int y = box.top; y < bottom; y += kFlatStep) {
    for (int c = 0; c < p.channels; ++c) {
      const T* at = pixel<T>(p, box.image, c, y, box.left);
      for (int x = box.left; x < right; x += kFlatStep, at += kFlatStep * step)
        if (((*at == at[2 * step]) & (*at == at[5 * step])) && is_flat(at)) return true;
    }
  }
  return false;
}

// Adds what a few rows of a chunk hold to the findings of its boxes.
template <class T>
NOINLINE void survey(const Pixels& p, const Chunk& strip, int16_t* findings) {
  // Whole rows are the quickest to read, and holes are rare.
  const bool holes = std::is_same_v<T, float> && has_hole(p, strip);
  for (Chunk box = strip; box.left < strip.left + strip.cols; box.left += kSurveyBox) {
    box.cols = std::min(kSurveyBox, strip.left + strip.cols - box.left);
    int16_t found = box.top % kSurveyBox ? *findings : 0;
    if (holes && !(found & kHole) && has_hole(p, box)) found |= kHole;
    if (p.channels > 1 && !(found & kColour) && has_colour<T>(p, box)) found |= kColour;
    if (!(found & kFlat) && has_flat_square<T>(p, box)) found |= kFlat;
    *findings++ = found;
  }
}

// The two highest and the two lowest of some values.
struct Ends {
  Vec highest, high, low, lowest;
};

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

INLINE Ends ends_of(const float* first, const float* second) {
  const Vec high = larger(load(first), load(second)), low = smaller(load(first), load(second));
  return {high, low, high, low};
}

INLINE Ends merged(const Ends& a, const Ends& b) {
  return {larger(a.highest, b.highest),
          larger(smaller(a.highest, b.highest), larger(a.high, b.high)),
          smaller(larger(a.lowest, b.lowest), smaller(a.low, b.low)), smaller(a.lowest, b.lowest)};
}

// Finds the greatest prominence in each box of a chunk, from three rows at a time.
template <class T>
class Peaks {
 public:
  explicit Peaks(const Pixels& p)
      : p_(p),
        pitch_((std::min<int64_t>(p.width, kChunkCols) / kLanes + 3) * kLanes),
        rows_(3 * p.channels * pitch_) {}

  void add_to(int16_t* findings, const Chunk& chunk) {
    Vec best[kChunkCols / kSurveyBox] = {}, lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (int y = chunk.top - 1; y <= chunk.top + chunk.rows; ++y) {
      read(chunk, y);
      for (int c = 0; y > chunk.top && c < p_.channels; ++c) {
        const float *up = row(y - 2, c), *own = row(y - 1, c), *down = row(y, c);
        for (int x = 0; x < chunk.cols; x += kLanes) {
          const Ends around =
              merged(merged(ends_of(up + x - 1, up + x), ends_of(up + x + 1, own + x - 1)),
                     merged(ends_of(own + x + 1, down + x - 1), ends_of(down + x, down + x + 1)));
          const Vec value = load(own + x), beyond = larger(value - around.high, around.low - value);
          const Vec found =
              larger(beyond - kSpreads * (around.high - around.low), magnitude(value) * kWildShare);
          Vec& most = best[x / kSurveyBox];
          most = lanes < float(chunk.cols - x) ? larger(most, found) : most;
        }
      }
    }
    for (int box = 0; box * kSurveyBox < chunk.cols; ++box) {
      int32_t most = 0;  // positive floats are ordered as their bits are
      for (int lane = 0; lane < kLanes; ++lane) most = std::max(most, ((Bits)best[box])[lane]);
      findings[box] |= prominence_finding(most);
    }
  }

 private:
  INLINE float* row(int y, int c) {
    return rows_ + ((y + 3) % 3 * p_.channels + c) * pitch_ + kLanes;
  }

  // With a pixel more on each side, and with 0 for the holes.
  void read(Chunk chunk, int y) {
    const int before = chunk.left > 0, cols = chunk.cols, after = chunk.left + cols < p_.width;
    chunk.left -= before, chunk.cols += before + after;
    read_row<T>(row(y, 0) - before, pitch_, p_, chunk, reflected(y, int(p_.height)));
    for (int c = 0; c < p_.channels; ++c) {
      float* own = row(y, c);
      for (int x = -kLanes; std::is_same_v<T, float> && x <= cols; x += kLanes)
        store(own + x, magnitude(load(own + x)) < kLargestValue ? load(own + x) : Vec{});
      if (!before) own[-1] = own[p_.width > 1];
      if (!after) own[cols] = own[cols - 2];
    }
  }

  const Pixels& p_;
  const int64_t pitch_;
  Buffer rows_;
};

// `ReadInArgs::variance_at` for a row of blocks, and then its root.
void apply_curve(const ReadInArgs& a, int64_t image, const float* brightness, float* levels,
                 int count) {
  const float *knots = a.curves + image * a.curve_stride, *variances = knots + a.knots;
  std::fill_n(levels, count, variances[0]);
  for (int k = 0; k < a.knots; ++k) {
    const float knot = knots[k], variance = variances[k];
    const bool level = k + 1 == a.knots || knots[k + 1] == knot;
    const float slope = level ? 0 : (variances[k + 1] - variance) / (knots[k + 1] - knot);
    for (int x = 0; x < count; x += kLanes) {
      const Vec beyond = load(brightness + x) - knot;
      store(levels + x, beyond >= 0.0f ? variance + slope * beyond : load(levels + x));
    }
  }
  for (int x = 0; x < count; ++x) levels[x] = std::sqrt(std::max(levels[x], 0.0f));
}

template <class T>
class ReadInWorker {
 public:
  explicit ReadInWorker(const ReadInArgs& a)
      : a_(a),
        tall_(int(std::min(a.scale, a.in.height))),
        wide_(int(std::min(a.scale, a.in.width))),
        enlarger_(a.coarse),
        peaks_(a.in),
        sums_(a.means ? (a.in.channels + 2) * kChunkCols : 0) {}

  // The survey looks at each strip while it is still in the cache.
  void operator()(const Chunk& chunk) {
    const Pixels& p = a_.in;
    const int64_t down = ceil_div<int64_t>(p.height, kSurveyBox);
    const int64_t across = ceil_div<int64_t>(p.width, kSurveyBox);
    const int64_t box =
        (chunk.image * down + chunk.top / kSurveyBox) * across + chunk.left / kSurveyBox;
    for (Chunk strip = chunk; strip.top < chunk.top + chunk.rows; strip.top += kStripRows) {
      strip.rows = std::min(kStripRows, chunk.top + chunk.rows - strip.top);
      if (a_.means) read(strip);
      if (a_.findings) survey<T>(p, strip, a_.findings + box);
    }
    if (a_.findings && a_.means) peaks_.add_to(a_.findings + box, chunk);
  }

 private:
  void read(const Chunk& chunk) {
    const Pixels& p = a_.in;
    const int64_t plane = p.height * p.width;
    // Without `planar`, the input is planar float32 already.
    const float* image = a_.planar ? a_.planar : static_cast<const float*>(p.data);
    for (int y = chunk.top; y < chunk.top + chunk.rows; ++y) {
      const int64_t first = chunk.image * p.channels * plane + y * p.width + chunk.left;
      if (a_.planar) read_row<T>(a_.planar + first, plane, p, chunk, y);
      for (int c = 0; c < p.channels; ++c) {
        if (a_.coarse.data) {
          const int64_t which = chunk.image * p.channels + c;
          add(a_.planar + first + c * plane,
              enlarger_.row(which, y, chunk.left, chunk.left + chunk.cols), chunk.cols);
        }
        float* sums = sums_ + int64_t(c) * kChunkCols;
        if (y % tall_ == 0) std::fill_n(sums, chunk.cols, 0.0f);
        add(sums, image + first + c * plane, chunk.cols);
      }
      if (y % tall_ == tall_ - 1) finish_blocks(chunk, y / tall_);
    }
  }

  static INLINE void add(float* __restrict to, const float* __restrict from, int count) {
    for (int x = 0; x < count; ++x) to[x] += from[x];
  }

  void finish_blocks(const Chunk& chunk, int row) {
    const int64_t channels = a_.in.channels, rows = a_.in.height / tall_,
                  cols = a_.in.width / wide_;
    const int count = chunk.cols / wide_, first = chunk.left / wide_;
    const float area = float(tall_ * wide_);
    float *brightness = sums_ + channels * kChunkCols, *levels = brightness + kChunkCols;
    std::fill_n(brightness, count, 0.0f);
    for (int64_t c = 0; c < channels; ++c) {
      float* __restrict means =
          a_.means + ((chunk.image * channels + c) * rows + row) * cols + first;
      const float* __restrict sums = sums_ + c * kChunkCols;
      with_constant(
          wide_, [&](auto wide) __attribute__((always_inline)) {
            for (int block = 0; block < count; ++block) {
              float sum = sums[block * wide];
              for (int x = 1; x < wide; ++x) sum += sums[block * wide + x];
              means[block] = sum / area;
            }
          });
      if (a_.levels) add(brightness, means, count);
    }
    if (!a_.levels) return;
    for (int block = 0; block < count; ++block) brightness[block] /= float(channels);
    apply_curve(a_, chunk.image, brightness, levels, count);
    std::copy_n(levels, count, a_.levels + (chunk.image * rows + row) * cols + first);
  }

  const ReadInArgs& a_;
  const int tall_, wide_;
  Enlarger enlarger_;
  Peaks<T> peaks_;
  Buffer sums_;
};

void read_in(const ReadInArgs& a, const Pool& pool) {
  for_each_chunk(a.in, pool, [&](auto type) { return ReadInWorker<decltype(type)>(a); });
}

// Rounds `count` values in place, from the pixel whose dither has `phase`. `shifts` are the boxes'.
template <class T>
NOINLINE void round_row(const WriteOutArgs& a, float* values, const float* originals, int count,
                        uint32_t phase, const uint32_t* shifts) {
  static_assert(kDitherBox % kLanes == 0);
  using Phases = uint32_t __attribute__((vector_size(sizeof(Vec))));
  const uint32_t step = uint32_t(a.col_step);
  const float lowest = float(a.lowest), highest = float(a.highest);
  Phases phases;
  for (int lane = 0; lane < kLanes; ++lane) phases[lane] = phase + lane * step;
  for (int x = 0; x < count; x += kLanes, phases += kLanes * step) {
    const Vec value = at_most(at_least(load(values + x), lowest), highest);
    const Vec truncated = __builtin_convertvector(__builtin_convertvector(value, Bits), Vec);
    const Vec whole = truncated > value ? truncated - 1.0f : truncated;
    const Bits level = (Bits)((phases + shifts[x / kDitherBox]) / kPhasesPerLevel);
    Vec spread = (__builtin_convertvector(level, Vec) + 0.5f) * (1.0f / kDitherLevels) - 0.5f;
    if (sizeof(T) == 1) spread *= at_least(1.0f - whole * (1 / kDitherFade), 0);
    const Vec rounded = value - whole > spread + 0.5f ? whole + 1.0f : whole;
    const Vec original = load(originals + x);
    const float most = sizeof(T) == 1 ? kKeptChange : kKeptShare;
    const Vec slack = at_most(magnitude(original) * kKeptShare, most);
    store(values + x, magnitude(value - original) <= slack ? original : rounded);
  }
}

void write_out(const WriteOutArgs& a, const Pool& pool) {
  const int64_t channels = a.out.channels;
  for_each_chunk(a.out, pool, [&](auto type) {
    using T = decltype(type);
    return [&, lines = Buffer(2 * channels * kChunkCols)](const Chunk& chunk) {
      float *values = lines, *originals = values + channels * kChunkCols;
      uint32_t shifts[kChunkCols / kDitherBox];
      for (int y = chunk.top; y < chunk.top + chunk.rows; ++y) {
        read_row<float>(values, kChunkCols, a.result, chunk, y);
        if constexpr (std::is_integral_v<T>) {
          read_row<T>(originals, kChunkCols, a.original, chunk, y);
          if (y % kDitherBox == 0) {
            for (int x = 0; x < chunk.cols; x += kDitherBox)
              shifts[x / kDitherBox] = a.box_shift(chunk.image, y, chunk.left + x);
          }
          const uint32_t phase = a.phase_at(chunk.image, y, chunk.left);
          for (int64_t at = 0; at < channels * kChunkCols; at += kChunkCols)
            round_row<T>(a, values + at, originals + at, chunk.cols, phase, shifts);
        }
        write_row<T>(a.out, chunk, y, values, kChunkCols);
      }
    };
  });
}
