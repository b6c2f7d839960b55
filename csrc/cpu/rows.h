// Reading rows of the extended image.

// A range of extended columns, prepared once and then read from many rows.
class Columns {
 public:
  explicit Columns(const Source& in) : in_(in) {}

  void start_at(int64_t first, int count) {
    offsets_.resize(count);
    run_begin_ = run_end_ = 0;
    for (int x = 0, begin = 0; x < count; ++x) {
      offsets_[x] = in_.col_offset(first + x);
      if (offsets_[x] < 0) {
        begin = x + 1;
        continue;
      }
      if (x > begin && offsets_[x] != offsets_[x - 1] + in_.col_stride) begin = x;
      if (x + 1 - begin > run_end_ - run_begin_) run_begin_ = begin, run_end_ = x + 1;
    }
  }

  void read(float* __restrict to, int64_t image, int channel, int64_t y) const {
    const int count = int(offsets_.size());
    const int64_t offset = in_.row_offset(y);
    if (offset < 0) return void(std::memset(to, 0, count * sizeof(float)));
    const float* row = in_.data + image * in_.batch_stride + channel * in_.channel_stride + offset;
    for (int x = 0; x < run_begin_; ++x) to[x] = offsets_[x] < 0 ? 0 : row[offsets_[x]];
    for (int x = run_end_; x < count; ++x) to[x] = offsets_[x] < 0 ? 0 : row[offsets_[x]];
    if (run_begin_ == run_end_) return;
    const float* from = row + offsets_[run_begin_];
    const int length = run_end_ - run_begin_;
    to += run_begin_;
    if (in_.col_stride == 1) {
      std::memcpy(to, from, length * sizeof(float));
    } else if (in_.col_stride == 3) {  // interleaved RGB: a constant lets the compiler vectorise
      for (int x = 0; x < length; ++x) to[x] = from[3 * x];
    } else {
      for (int x = 0; x < length; ++x) to[x] = from[x * in_.col_stride];
    }
  }

  // Adds a row of another image, which `from` holds from column `first`. The source must be
  // contiguous, and every column must lie inside it.
  void add(float* __restrict to, const float* __restrict from, int first) const {
    const int count = int(offsets_.size()), begin = run_begin_, end = run_end_;
    for (int x = 0; x < begin; ++x) to[x] += from[offsets_[x] - first];
    for (int x = end; x < count; ++x) to[x] += from[offsets_[x] - first];
    from += offsets_[begin] - first;
    for (int x = begin; x < end; ++x) to[x] += from[x - begin];
  }

  // The part of row `y` that lies in one piece in memory, as its start and its length.
  std::pair<const float*, int> run(int64_t image, int channel, int64_t y) const {
    const int64_t offset = in_.row_offset(y);
    if (offset < 0 || run_begin_ == run_end_ || in_.col_stride != 1) return {in_.data, 0};
    const float* row = in_.data + image * in_.batch_stride + channel * in_.channel_stride + offset;
    return {row + offsets_[run_begin_], run_end_ - run_begin_};
  }

 private:
  const Source& in_;
  std::vector<int64_t> offsets_;
  int run_begin_ = 0, run_end_ = 0;  // the longest run of neighbours in the source
};
