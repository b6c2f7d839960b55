// The separable rule on an image that is one pixel high or wide.
//
// Mirroring makes every line of a patch the same. Only 8 of a channel's 64 coefficients are then
// not zero, and the two rows of patches are equal, which saves nine tenths of the work.

// The long axis of such an image.
struct Line {
  bool upright;
  const int32_t* sources;
  int64_t source_stride, lead, length;
  int across;  // where the result lies in its cell, on the short axis

  static std::optional<Line> of(const SeparableArgs& a) {
    auto repeats = [](const int32_t* sources, int64_t count) {
      return std::all_of(sources, sources + count, [](int32_t source) { return source == 0; });
    };
    const Source& in = a.in;
    if (a.out.height == 1 && a.sigma_row_stride == 0 && repeats(in.rows, in.row_count))
      return Line{false, in.cols, in.col_stride, a.left, a.out.width, int(a.top % kCell)};
    if (a.out.width == 1 && a.sigma_col_stride == 0 && repeats(in.cols, in.col_count))
      return Line{true, in.rows, in.row_stride, a.top, a.out.height, int(a.left % kCell)};
    return std::nullopt;
  }
};

class LineWorker {
 public:
  static constexpr int kResultCells = kStrip - 1;  // that one strip of patches covers twice

  LineWorker(const SeparableArgs& a, const Line& line)
      : a_(a),
        line_(line),
        channels_(int(a.in.channels)),
        analysis_(a.rule.analysis),
        synthesis_(a.rule.synthesis),
        finder_(a.rule, channels_, line.upright ? kSide : 1),
        pixels_(int64_t(channels_) * kLine),
        lines_(int64_t(channels_ + 1) * kLine),
        phases_(kSide * kCells),
        // What the first row of each basis does to a constant, along the short axis.
        analysis_gain_(2 * std::accumulate(a.rule.analysis, a.rule.analysis + kCell, 0.0f)),
        synthesis_gain_(a.rule.synthesis[line.across] + a.rule.synthesis[kCell - 1 - line.across]) {
  }

  // Computes the cells from `first_cell`.
  void run(int64_t image, int64_t first_cell) {
    if (image != image_) finder_.start_image(image_ = image);
    const int64_t origin = (first_cell - 1) * kCell;
    const int64_t extent = line_.upright ? a_.in.row_count : a_.in.col_count;
    const int count = int(std::min<int64_t>(kCell * (kStrip + 1), extent - origin));
    read(origin, count);
    find_sigmas(origin, count);

    float *phases = phases_, *spare = lines_ + int64_t(channels_) * kLine;
    for (int c = 0; c < channels_; ++c) {
      const float* mix = a_.rule.mix + image * a_.rule.mix_stride + c * channels_;
      mix_lines(spare, mix, pixels_, channels_, kLine, kLine);
      split_cells(phases, kCells, spare, kCells);
      EACH_VECTOR(lane) {
        const auto channel = finder_.channel(c, lane);
        analysis_.analyse(
            GET(x) { return load(phases + x % kCell * kCells + x / kCell + lane); },
            PUT(k, value) {
              if (k) channel.put(k, value * analysis_gain_);
            });
      }
    }
    finder_.think([] {});
    for (int c = 0; c < channels_; ++c) {
      EACH_VECTOR(lane) {
        const auto channel = finder_.channel(c, lane);
        synthesis_.synthesise(
            GET(k) { return k ? channel.noise(k) : Vec{}; },
            PUT(x, value) { store(phases + x * kCells + lane, value * synthesis_gain_); });
      }
      join_cells(lines_ + int64_t(c) * kLine, phases, kCells, kStrip + 1);
    }

    const int64_t start = origin - line_.lead;
    const int begin = int(std::max<int64_t>(kCell, -start));
    const int end = int(std::min<int64_t>(kCell * kStrip, line_.length - start));
    for (int c = 0; c < channels_; ++c) {
      const float* unmix = a_.rule.unmix + image * a_.rule.unmix_stride + c * channels_;
      write_result(a_, (image * channels_ + c) * line_.length + start + begin,
                   pixels_ + int64_t(c) * kLine + begin, unmix, lines_ + begin, kLine, end - begin);
    }
  }

 private:
  static constexpr int kCells = kStrip + kLanes, kLine = kCell * kCells;

  void read(int64_t origin, int count) {
    const Source& in = a_.in;
    const int32_t* sources = line_.sources + origin;
    const int64_t size = line_.upright ? in.height : in.width;
    for (int c = 0; c < channels_; ++c) {
      const float* from = in.data + image_ * in.batch_stride + c * in.channel_stride;
      float* to = pixels_ + int64_t(c) * kLine;
      for (int i = 0; i < count; ++i)
        to[i] = sources[i] >= 0 && sources[i] < size ? from[sources[i] * line_.source_stride] : 0;
      if (!a_.coarse.data) continue;
      const auto [low, high] = std::minmax_element(sources, sources + count);
      const float* change = enlarger_.row(image_ * channels_ + c, 0, *low, *high + 1);
      for (int i = 0, first = *low; i < count; ++i) to[i] += change[sources[i] - first];
    }
  }

  void find_sigmas(int64_t origin, int count) {
    const Levels& levels = a_.levels;
    float sigma[kStrip] = {}, squares[kStrip + 1] = {};
    for (int i = 0; levels.data && i < count; ++i) {
      const int source = line_.sources[origin + i];
      const int64_t at = line_.upright ? levels.row(source) * levels.width : levels.col(source);
      const float level = levels.data[image_ * levels.batch_stride + at];
      squares[i / kCell] += level * level;
    }
    for (int i = 0; i < count / kCell - 1; ++i) {
      const int patch = int(origin / kCell) + i;
      sigma[i] =
          std::abs(a_.sigma_at(image_, line_.upright ? patch : 0, line_.upright ? 0 : patch));
      if (levels.data) sigma[i] *= std::sqrt((squares[i] + squares[i + 1]) / kSide);
    }
    EACH_VECTOR(lane) finder_.start(lane, load(sigma + lane));
  }

  const SeparableArgs& a_;
  const Line line_;
  const int channels_;
  const MirroredBasis analysis_, synthesis_;
  NoiseFinder<kSide> finder_;
  // A coarse change of one column has the same memory as one of one row.
  Enlarger enlarger_{{a_.coarse.data, 1, a_.coarse.height* a_.coarse.width, a_.coarse.scale}};
  Buffer pixels_, lines_, phases_;
  const float analysis_gain_, synthesis_gain_;
  int64_t image_ = -1;
};

void shrink_line(const SeparableArgs& a, const Line& line, const Pool& pool) {
  constexpr int64_t kStep = LineWorker::kResultCells, kTask = 32 * kStep;
  const int64_t first = line.lead / kCell, end = ceil_div<int64_t>(line.lead + line.length, kCell);
  const int64_t parts = ceil_div(end - first, kTask);
  run_workers(pool, a.in.batch * parts, [&](Tasks& tasks) {
    LineWorker worker(a, line);
    for (int64_t task; tasks.take(task);) {
      const int64_t begin = first + task % parts * kTask;
      for (int64_t cell = begin; cell < std::min(begin + kTask, end); cell += kStep)
        worker.run(task / parts, cell);
    }
  });
}
