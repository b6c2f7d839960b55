// Weighted sums of warped frames. patchpca/stacks/blending.py defines them.

constexpr int kBlendRows = 8 * kCell, kBlendCols = 1024;  // the pixels of a task

// The weights of pixels in a line, for a place that lies `t` past the second of them. Four serve
// for t < 1, and five for t < 2.
template <int Taps>
INLINE void cubic_weights(Vec t, Vec (&weights)[Taps]) {
  const Bits is_far = t >= 1.0f;
  if (Taps == 5) t = is_far ? t - 1.0f : t;
  const Vec rest = 1.0f - t, both = -0.75f * t * rest;
  const Vec second = (1.25f * t - 2.25f) * t * t + 1.0f;
  const Vec near[] = {Vec{}, both * rest, second, 1.0f - both - second, both * t, Vec{}};
  UNROLL for (int k = 0; k < Taps; ++k) weights[k] =
      Taps == 5 ? (is_far ? near[k] : near[k + 1]) : near[k + 1];
}

// One plane of a flow or a weight at full size. Its rows of blocks are enlarged only along their
// length, once for all the rows of pixels that lie between them.
class Field {
 public:
  struct Row {
    const float *upper, *lower;
    float share;
    INLINE Vec at(int x) const {
      return load(upper + x) + share * (load(lower + x) - load(upper + x));
    }
  };

  Field(const Coarse& coarse, int plane, int pitch)
      : coarse_(coarse),
        first_(plane * coarse.height),
        pitch_(pitch),
        enlarger_({coarse.data, 1, coarse.width, coarse.scale}),
        rows_(coarse.data ? 2 * pitch : 0) {}

  Row row(int y, int left, int cols) {
    const Coarse::Between down = coarse_.between(y, int(coarse_.height));
    return {enlarged(down.first, left, cols), enlarged(down.second, left, cols), down.share};
  }

 private:
  const float* enlarged(int row, int left, int cols) {
    float* to = rows_ + row % 2 * pitch_;
    if (std::exchange(held_[row % 2], {row, left}) != std::pair(row, left))
      std::copy_n(enlarger_.row(first_ + row, 0, left, left + cols), cols, to);
    return to;
  }

  Coarse coarse_;
  int64_t first_, pitch_;
  Enlarger enlarger_;
  Buffer rows_;
  std::pair<int, int> held_[2] = {{-1, 0}, {-1, 0}};
};

// Motion is smooth, so most lanes of a vector move by the same whole pixels, and read neighbours in
// memory. A flow near a whole number lies on both sides of it, and a fifth tap then serves both.
struct Shifted {
  Vec places[2];  // across and down, from `shifts`
  Bits lanes;
  int x, shifts[2], taps;
};

// Reads a row of every term before it writes that row, so an output may be an unmoved term.
class BlendWorker {
 public:
  explicit BlendWorker(const BlendArgs& a)
      : a_(a),
        height_(a.height),
        width_(a.width),
        pitch_(ceil_div(std::min(width_, kBlendCols), kStrip) * kStrip + kLanes) {
    fields_.reserve(3 * a.count);
    for (const BlendTerm* term = a.terms; term < a.terms + a.count; ++term) {
      for (int axis = 0; axis < 2; ++axis) fields_.emplace_back(term->flow, axis, pitch_);
      fields_.emplace_back(term->weight, 0, pitch_);
    }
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
  static constexpr int kTaps = 5, kRead = kLanes + kTaps - 1, kEdge = 3 * kRead, kParts = 32;

  float* row(int term, int c) const { return rows_ + (c * a_.count + term) * pitch_; }
  Field::Row field(int term, int which, int y) {
    return fields_[3 * term + which].row(y, left_, cols_);
  }

  NOINLINE void read(int term, int y) {
    const auto& [image, flow, weight] = a_.terms[term];
    const int cols = cols_, whole = cols / kLanes * kLanes;
    const int64_t width = width_;
    if (flow.data) warp(term, y);
    for (int64_t c = 0; !flow.data && c < a_.channels; ++c) {
      const float* from = image + (c * height_ + y) * width + left_;
      float* to = row(term, c);
      for (int x = 0; x < whole; x += kLanes) {
        store(to + x, load(from + x));
        __builtin_prefetch(from + width + x, 0, 2);
      }
      std::copy(from + whole, from + cols, to + whole);
    }
    if (!weight.data) return;
    const Field::Row factors = field(term, 2, y);
    for (int c = 0; c < a_.channels; ++c) {
      float* to = row(term, c);
      for (int x = 0; x < cols; x += kLanes) store(to + x, load(to + x) * factors.at(x));
    }
  }

  // Finding the shifts is one long chain of steps, which overlap only in a loop of their own.
  NOINLINE void warp(int term, int y) {
    const Field::Row fields[] = {field(term, 0, y), field(term, 1, y)};
    Shifted parts[kParts], *part = parts;
    for (int x = 0, cols = cols_; x < cols; x += kLanes) {
      const Vec flows[] = {fields[0].at(x), fields[1].at(x)};
      for (uint32_t waiting = (1u << std::min(kLanes, cols - x)) - 1; waiting;) {
        Bits lanes = ~Bits{}, far = {};
        UNROLL for (int axis = 0; axis < 2; ++axis) {
          Bits whole = __builtin_convertvector(flows[axis], Bits);
          whole += flows[axis] < __builtin_convertvector(whole, Vec);
          int shift = whole[__builtin_ctz(waiting)];
          shift -= (lane_bits(whole == shift - 1) & waiting) != 0;
          lanes &= (whole == shift) | (whole == shift + 1), far |= whole != shift;
          part->places[axis] = flows[axis] - float(shift), part->shifts[axis] = shift;
        }
        part->lanes = lanes, part->x = x, part->taps = 4 + (lane_bits(far & lanes) != 0);
        waiting &= ~lane_bits(lanes);
        if (++part == parts + kParts) interpolate(term, y, parts, std::exchange(part, parts));
      }
    }
    interpolate(term, y, parts, part);
  }

  NOINLINE void interpolate(int term, int y, const Shifted* part, const Shifted* end) const {
    const float* const image = a_.terms[term].image;
    const int left = left_, height = height_;
    const int64_t width = width_, plane = height * width;
    for (; part < end; ++part) {
      const int top = y + part->shifts[1] - 1, first = left + part->x + part->shifts[0] - 1;
      const bool is_inside =
          top >= 0 && top + kTaps <= height && first >= 0 && first + kRead <= width;
      const float* from = is_inside ? image + top * width + first : past_edge(image, top, first);
      const int64_t pitch = is_inside ? width : kEdge, step = is_inside ? plane : kTaps * kEdge;
      if (part->taps == 4)
        interpolate<4>(row(term, 0), *part, from, pitch, step);
      else
        interpolate<5>(row(term, 0), *part, from, pitch, step);
    }
  }

  template <int Taps>
  INLINE void interpolate(float* to, const Shifted& part, const float* from, int64_t pitch,
                          int64_t step) const {
    Vec across[Taps], down[Taps];
    cubic_weights(part.places[0], across), cubic_weights(part.places[1], down);
    const int64_t channels = a_.channels, between = a_.count * pitch_;
    to += part.x;
    for (int c = 0; c < channels; ++c, from += step, to += between) {
      Vec sum = {};
      UNROLL for (int r = 0; r < Taps; ++r) {
        Vec line = across[0] * load(from + r * pitch);
        UNROLL for (int k = 1; k < Taps; ++k) line += across[k] * load(from + r * pitch + k);
        sum += down[r] * line;
      }
      store(to, part.lanes ? sum : load(to));
      __builtin_prefetch(from + Taps * pitch + kLanes);  // for the next row
    }
  }

  // The rows that a vector reads of each channel, in which the edge pixels go on beyond the edges.
  NOINLINE const float* past_edge(const float* image, int top, int first) const {
    const int count = std::min(kRead, width_), start = std::clamp(first, 0, width_ - count);
    float* to = edge_;
    for (int64_t c = 0; c < a_.channels; ++c)
      for (int y = top; y < top + kTaps; ++y, to += kEdge) {
        const float* line = image + (c * height_ + std::clamp(y, 0, height_ - 1)) * width_ + start;
        if (first < start) std::fill_n(to, kRead, line[0]);
        if (first + kRead > width_) std::fill_n(to + kRead + count, kRead, line[count - 1]);
        if (count == kRead)  // a constant length needs no call
          std::memcpy(to + kRead, line, kRead * sizeof(float));
        else
          std::copy_n(line, count, to + kRead);
      }
    return edge_ + kRead + std::clamp(first - start, -kRead, count);
  }

  NOINLINE void write(int c, int y) {
    const int64_t image = a_.channels * a_.height * a_.width, pitch = pitch_;
    for (int x = 0; x < cols_; x += kStrip) {
      float *out = a_.out + (int64_t(c) * height_ + y) * width_ + left_ + x, *sums = squares_ + x;
      const int count = cols_ - x;
      product(
          a_.matrix, a_.outputs, a_.outputs, a_.count, Strips{row(0, c) + x, pitch},
          FINISH(o, lane, sum) {
            add(sums + o * pitch + lane, sum * sum);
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
      float* __restrict sums = squares_ + o * pitch_;
      for (int x = 0; x < whole; ++x)
        to[x] = (sums[4 * x] + sums[4 * x + 1] + sums[4 * x + 2] + sums[4 * x + 3]) * (scale / 4);
      if (rest) to[whole] = std::accumulate(sums + cols_ - rest, sums + cols_, 0.0f) * scale / rest;
      std::fill_n(sums, pitch_, 0.0f);
    }
  }

  const BlendArgs& a_;
  const int height_, width_, pitch_;
  int left_ = 0, cols_ = 0;
  std::vector<Field> fields_;  // of each term: its flow across and down, and its weight
  const Buffer rows_{a_.count * a_.channels * pitch_}, squares_{a_.outputs * pitch_};
  const Buffer edge_{a_.channels * kTaps * kEdge};
};

void blend(const BlendArgs& a, const Pool& pool) {
  const int64_t across = ceil_div<int64_t>(a.width, kBlendCols);
  run_workers(pool, ceil_div<int64_t>(a.height, kBlendRows) * across, [&](Tasks& tasks) {
    BlendWorker worker(a);
    for (int64_t task; tasks.take(task);)
      worker(task / across * kBlendRows, task % across * kBlendCols);
  });
}
