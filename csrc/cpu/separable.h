// The shrink operator for the separable rule.
//
// A worker streams down a tile, one row of 4×4 cells at a time. Cells are numbered row by row, and
// patch i covers cells i, i + 1, i + pitch and i + pitch + 1. A strip is the next kStrip patches,
// whichever rows they lie in, so narrow images fill the lanes too. The last patch of each row wraps
// around, and its result is never used.
//
// Each row of pixels is transformed once, for the two rows of patches that share it. Likewise their
// results are added before the inverse transform along the row.

// Planes of values for the cells that are in work. A vector may start at any cell.
class Ring {
 public:
  Ring(int planes, int capacity)
      : planes_(planes),
        capacity_(capacity),
        pitch_((ceil_div(capacity + 3 * kLanes, 16) | 1) * 16),  // odd, to use every cache set
        values_(int64_t(planes) * pitch_) {}

  int64_t pitch() const { return pitch_; }
  int place(int cell) const { return cell % capacity_; }
  int next(int place) const { return place + kLanes - (place + kLanes >= capacity_) * capacity_; }
  float* at(int plane, int place) const { return values_ + plane * pitch_ + kLanes + place; }

  // Call this after storing vectors for `count` cells. One near either end belongs at both.
  void wrap(int cell, int count) const {
    for (int i = 0, from = place(cell); i < count; i += kLanes, from = next(from)) {
      if (from >= kLanes && from <= capacity_ - kLanes) continue;
      const int to = from < kLanes ? from + capacity_ : from - capacity_;
      for (int plane = 0; plane < planes_; ++plane) store(at(plane, to), load(at(plane, from)));
    }
  }

 private:
  const int planes_, capacity_;
  const int64_t pitch_;
  Buffer values_;
};

// Cache lines that will soon be needed. A tile's rows are too short for the processor to foresee,
// and asking for them all at once would stall it, so they are fetched one by one amid arithmetic.
class Upcoming {
 public:
  void clear() { count_ = 0; }
  void add(const float* from, int count) {
    if (count == 0) return;
    const int lines = ceil_div(count, 16);
    if (int(lines_.size()) < count_ + lines + 1) lines_.resize(count_ + lines + 1);
    const float** to = lines_.data() + count_;
    for (int i = 0; i < lines; ++i) to[i] = from + 16 * i;
    to[lines] = from + count - 1;
    count_ += lines + 1;
  }

  // Fetches the next line, or the last one again.
  struct Fetcher {
    const float *const *next, *const *last;
    INLINE void operator()() {
      __builtin_prefetch(*next, 0, 2);
      next += next < last;
    }
  };
  Fetcher fetcher() const { return {lines_.data(), lines_.data() + std::max(count_ - 1, 0)}; }

 private:
  std::vector<const float*> lines_{&kOwnShare};  // an address that is not mapped would be slow
  int count_ = 0;
};

// The cells of the result, cut into tiles. Each patch and each sum is computed alike in any tile,
// so the thread count, which sets only the tiles' heights, never changes a bit.
struct SeparablePlan {
  static constexpr int kWidest = 96;  // cells in a row, with one of overlap on each side
  int first_row, first_col, rows, cols;
  int64_t down, across;

  SeparablePlan(const SeparableArgs& a, int threads)
      : first_row(int(a.top / kCell)),
        first_col(int(a.left / kCell)),
        rows(int(ceil_div<int64_t>(a.top + a.out.height, kCell)) - first_row),
        cols(int(ceil_div<int64_t>(a.left + a.out.width, kCell)) - first_col),
        across(ceil_div(cols, kWidest - 2)) {
    const int64_t columns = a.in.batch * across;
    down = std::max(ceil_div<int64_t>(int64_t(rows) * pitch(), 96 * kWidest),
                    ceil_div<int64_t>(threads, columns));
    const int64_t even = threads / std::gcd<int64_t>(threads, columns);
    if (even <= 2 * down) down = ceil_div(down, even) * even;
    down = std::min<int64_t>(down, ceil_div(rows, 4));
  }

  int pitch() const { return std::min(cols + 2, kWidest); }
};

class SeparableWorker {
 public:
  SeparableWorker(const SeparableArgs& a, int widest)
      : a_(a),
        channels_(int(a.in.channels)),
        cells_(ceil_div(widest, kLanes) * kLanes + kLanes),
        line_(kCell * cells_),
        analysis_(a.rule.analysis),
        synthesis_(a.rule.synthesis),
        finder_(a.rule, channels_, kSide),
        upper_(channels_ * kPlanes, capacity(widest)),
        lower_(channels_ * kPlanes, capacity(widest)),
        sigmas_(1, capacity(widest)),
        columns_(a.in),
        enlarger_(a.coarse),
        pixels_(int64_t(kCell) * channels_ * kept_pixels(widest) + kLanes, false),
        lines_(int64_t(channels_) * line_),
        phases_(kSide * cells_),
        squares_(3 * cells_) {}

  // Computes `rows` × `cols` cells, from cell (top, left).
  void run(int64_t image, int top, int left, int rows, int cols) {
    image_ = image, top_ = top - 1, left_ = left - 1, pitch_ = cols + 2;
    finder_.start_image(image);
    columns_.start_at(int64_t(left_) * kCell, kCell * pitch_);
    const int32_t* sources = a_.in.cols + int64_t(left_) * kCell;
    const auto [low, high] = std::minmax_element(sources, sources + kCell * pitch_);
    source_begin_ = *low, source_end_ = *high + 1;

    int done = 0, written = 1;
    for (int row = 0; row < rows + 2; ++row) {
      read(row);
      if (a_.levels.data) sum_levels(row);
      if (row > 0) find_sigmas(row - 1);
      foresee(row);
      fetch_ = upcoming_.fetcher();
      const int ready = row * pitch_;
      for (; row == rows + 1 ? done < ready : done + kStrip <= ready; done += kStrip) shrink(done);
      for (; written <= rows && (written + 1) * pitch_ <= done; ++written) write(written);
    }
  }

 private:
  static constexpr int kPlanes = kSide * kCell;  // of a channel: each frequency of each pixel row

  // From the row that is next to be written to the end of the one that is being read.
  static int capacity(int pitch) { return (ceil_div(3 * pitch, kLanes) + 1) * kLanes + 2 * kStrip; }

  // The pixels that were read are kept until their row is written.
  static int kept_rows(int pitch) { return 4 + kStrip / pitch; }
  static int kept_line(int pitch) { return ceil_div(kCell * pitch, kLanes) * kLanes; }
  static int kept_pixels(int widest) {
    int most = 0;
    for (int pitch = 3; pitch <= widest; ++pitch)
      most = std::max(most, kept_rows(pitch) * kept_line(pitch));
    return most;
  }
  float* pixels(int row, int y) const {
    return pixels_ + int64_t(row % kept_rows(pitch_) * kCell + y) * channels_ * kept_line(pitch_);
  }

  NOINLINE void read(int row) {
    const float* mix = a_.rule.mix + image_ * a_.rule.mix_stride;
    const int pitch = pitch_, cells = cells_, line = kept_line(pitch),
              first = upper_.place(row * pitch);
    const int64_t frequency = kCell * upper_.pitch();
    float* phases = phases_;
    const MirroredBasis basis = analysis_;
    for (int y = 0; y < kCell; ++y) {
      const int64_t at = int64_t(top_ + row) * kCell + y;
      float* lines = pixels(row, y);
      for (int c = 0; c < channels_; ++c) {
        float* to = lines + int64_t(c) * line;
        store(to + line - kLanes, Vec{});
        columns_.read(to, image_, c, at);
        if (!a_.coarse.data) continue;
        const float* change =
            enlarger_.row(image_ * channels_ + c, a_.in.rows[at], source_begin_, source_end_);
        columns_.add(to, change, source_begin_);
      }
      for (int c = 0; c < channels_; ++c) {
        mix_lines(lines_, mix + c * channels_, lines, channels_, line, line);
        split_cells(phases, cells, lines_, ceil_div(pitch, kLanes) * kLanes);
        for (int col = 0, place = first; col < pitch; col += kLanes, place = upper_.next(place)) {
          float* to = upper_.at(c * kPlanes + y, place);
          basis.analyse(
              GET(x) { return load(phases + x % kCell * cells + x / kCell + col); },
              PUT(k, value) { store(to + k * frequency, value); });
        }
      }
    }
    upper_.wrap(row * pitch, pitch);
  }

  // Lists the memory of the next row to be read, and of the one that this row completes.
  NOINLINE void foresee(int row) {
    upcoming_.clear();
    const int64_t left = std::max<int64_t>(int64_t(left_ + 1) * kCell - a_.left, 0);
    const int width = int(std::min<int64_t>(kCell * (pitch_ - 2), a_.out.width - left));
    if (width < 64) return;  // then the rows follow each other in memory, or are few
    for (int c = 0; c < channels_; ++c) {
      if (const Coarse& coarse = a_.coarse; coarse.data) {
        const int64_t y = std::min<int64_t>(kCell * (top_ + row + 2), a_.in.row_count) - 1;
        const int64_t at = (image_ * channels_ + c) * coarse.height +
                           coarse.between(a_.in.rows[y], int(coarse.height)).second;
        const int first = coarse.between(source_begin_, int(coarse.width)).first;
        const int last = coarse.between(source_end_ - 1, int(coarse.width)).second;
        upcoming_.add(coarse.data + at * coarse.width + first, last - first + 1);
      }
      for (int y = 0; y < kCell; ++y) {
        const auto [pixels, count] = columns_.run(image_, c, int64_t(top_ + row + 1) * kCell + y);
        upcoming_.add(pixels, count);
        const int64_t at = int64_t(top_ + row - 1) * kCell + y - a_.top;
        if (row < 2 || at < 0 || at >= a_.out.height) continue;
        const int64_t to = ((image_ * channels_ + c) * a_.out.height + at) * a_.out.width + left;
        upcoming_.add(a_.out.data + to, width);
        if (a_.noisy) upcoming_.add(a_.noisy + to, width);
      }
    }
  }

  // The squared levels of each cell of this row, summed.
  NOINLINE void sum_levels(int row) {
    const Levels& levels = a_.levels;
    const int64_t first = levels.col(source_begin_);
    const int count = int(levels.col(source_end_ - 1) - first + 1);
    column_sums_.assign(count, 0);
    float* __restrict sums = column_sums_.data();
    for (int y = 0; y < kCell; ++y) {
      const int64_t at = levels.row(a_.in.rows[int64_t(top_ + row) * kCell + y]);
      const float* from = levels.data + image_ * levels.batch_stride + at * levels.width + first;
      for (int x = 0; x < count; ++x) sums[x] += from[x] * from[x];
    }
    const int32_t* sources = a_.in.cols + int64_t(left_) * kCell;
    float* to = squares_ + row % 2 * cells_;
    for (int col = 0; col < pitch_; ++col, sources += kCell) {
      auto sum = [&](int x) { return sums[levels.col(sources[x]) - first]; };
      to[col] = (sum(0) + sum(1)) + (sum(2) + sum(3));
    }
  }

  NOINLINE void find_sigmas(int row) {
    const float *one = squares_, *other = one + cells_;
    float* sigma = squares_ + 2 * cells_;
    for (int col = 0; col < pitch_ - 1; ++col)
      sigma[col] = std::abs(a_.sigma_at(image_, top_ + row, left_ + col));
    for (int col = 0; a_.levels.data && col < pitch_ - 1; ++col) {
      const float sum = (one[col] + other[col]) + (one[col + 1] + other[col + 1]);
      sigma[col] *= std::sqrt(sum / kPatchPixels);
    }
    int place = sigmas_.place(row * pitch_);
    for (int col = 0; col < pitch_; col += kLanes, place = sigmas_.next(place))
      store(sigmas_.at(0, place), load(sigma + col));
    sigmas_.wrap(row * pitch_, pitch_);
  }

  // Replaces the strip's cells in `upper_` by the upper halves of what its patches remove, and puts
  // the lower halves in `lower_`.
  NOINLINE void shrink(int first) {
    int above[kVectors], below[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      above[v] = v ? upper_.next(above[v - 1]) : upper_.place(first);
      below[v] = v ? upper_.next(below[v - 1]) : upper_.place(first + pitch_);
      finder_.start(v * kLanes, load(sigmas_.at(0, above[v])));
    }
    const int64_t plane = upper_.pitch();
    const MirroredBasis analysis = analysis_;
    for (int c = 0; c < channels_; ++c) {
      for (int v = 0; v < kVectors; ++v) {
        const auto channel = finder_.channel(c, v * kLanes);
        const float* halves[] = {upper_.at(c * kPlanes, above[v]),
                                 upper_.at(c * kPlanes, below[v])};
        NO_UNROLL for (int across = 0; across < kSide; ++across) {
          analysis.analyse(
              GET(y) { return load(halves[y / kCell] + (across * kCell + y % kCell) * plane); },
              PUT(down, value) {
                if (down || across) channel.put(across * kSide + down, value);
              });
        }
      }
    }
    fetch_ = finder_.think(fetch_);
    const MirroredBasis synthesis = synthesis_;
    for (int c = 0; c < channels_; ++c) {
      for (int v = 0; v < kVectors; ++v) {
        const auto channel = finder_.channel(c, v * kLanes);
        float* halves[] = {upper_.at(c * kPlanes, above[v]), lower_.at(c * kPlanes, above[v])};
        NO_UNROLL for (int across = 0; across < kSide; ++across) {
          synthesis.synthesise(
              GET(down) { return down || across ? channel.noise(across * kSide + down) : Vec{}; },
              PUT(y, value) {
                store(halves[y / kCell] + (across * kCell + y % kCell) * plane, value);
              });
        }
      }
    }
    upper_.wrap(first, kStrip);
    lower_.wrap(first, kStrip);
  }

  NOINLINE void write(int row) {
    const float* unmix = a_.rule.unmix + image_ * a_.rule.unmix_stride;
    const int pitch = pitch_, cells = cells_, line = kept_line(pitch);
    const int first_own = upper_.place(row * pitch), first_above = upper_.place((row - 1) * pitch);
    const int64_t frequency = kCell * upper_.pitch(), origin = int64_t(left_) * kCell - a_.left;
    const int begin = int(std::max<int64_t>(kCell, -origin));
    const int end = int(std::min<int64_t>(kCell * (pitch - 1), a_.out.width - origin));
    float* phases = phases_;
    const MirroredBasis basis = synthesis_;
    for (int y = 0; y < kCell; ++y) {
      const int64_t at = int64_t(top_ + row) * kCell + y - a_.top;
      if (at < 0 || at >= a_.out.height) continue;
      for (int c = 0; c < channels_; ++c) {
        for (int col = 0, own = first_own, above = first_above; col < pitch - 1;
             col += kLanes, own = upper_.next(own), above = upper_.next(above)) {
          const float *a = upper_.at(c * kPlanes + y, own), *b = lower_.at(c * kPlanes + y, above);
          basis.synthesise(
              GET(k) { return load(a + k * frequency) + load(b + k * frequency); },
              PUT(x, value) { store(phases + x * cells + col, value); });
        }
        join_cells(lines_ + int64_t(c) * line_, phases, cells,
                   ceil_div(pitch - 2, kLanes) * kLanes + 1);
      }
      for (int c = 0; c < channels_; ++c) {
        const int64_t to = ((image_ * channels_ + c) * a_.out.height + at) * a_.out.width + origin;
        write_result(a_, to + begin, pixels(row, y) + int64_t(c) * line + begin,
                     unmix + c * channels_, lines_ + begin, line_, end - begin);
      }
    }
  }

  const SeparableArgs& a_;
  const int channels_, cells_, line_;
  const MirroredBasis analysis_, synthesis_;
  NoiseFinder<kPatchPixels> finder_;
  Ring upper_, lower_, sigmas_;
  Columns columns_;
  Enlarger enlarger_;
  Upcoming upcoming_;
  Upcoming::Fetcher fetch_;
  Buffer pixels_, lines_, phases_, squares_;
  std::vector<float> column_sums_;
  int64_t image_ = 0;
  int top_ = 0, left_ = 0, pitch_ = 0;     // in cells, with the overlap
  int source_begin_ = 0, source_end_ = 0;  // the columns of the image that the tile shows
};

void shrink_separable(const SeparableArgs& a, const Pool& pool) {
  if (const std::optional<Line> line = Line::of(a)) return shrink_line(a, *line, pool);
  const SeparablePlan plan(a, pool.threads);
  run_workers(pool, a.in.batch * plan.across * plan.down, [&](Tasks& tasks) {
    SeparableWorker worker(a, plan.pitch());
    for (int64_t task; tasks.take(task);) {
      const int64_t band = task % plan.down, column = task / plan.down;
      const int top = int(plan.rows * band / plan.down);
      const int left = int(column % plan.across) * (plan.pitch() - 2);
      worker.run(column / plan.across, plan.first_row + top, plan.first_col + left,
                 int(plan.rows * (band + 1) / plan.down) - top,
                 std::min(plan.pitch() - 2, plan.cols - left));
    }
  });
}
