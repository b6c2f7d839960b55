// Rows of a coarse change, enlarged to the image's size.

class Enlarger {
 public:
  explicit Enlarger(const Coarse& coarse) : coarse_(coarse) {}

  // Pixels `begin` to `end` of row `y`. They last until the next call.
  const float* row(int64_t plane, int y, int begin, int end) {
    return coarse_.scale == 4 ? row<4>(plane, y, begin, end) : row<2>(plane, y, begin, end);
  }

 private:
  template <int Scale>
  const float* row(int64_t plane, int y, int begin, int end) {
    // Gap g lies between the centres of blocks g − 1 and g, and starts at pixel Scale·(g − ½).
    const int first = (begin + Scale / 2) / Scale;
    const int gaps = (end - 1 + Scale / 2) / Scale - first + 1;
    if (int(blocks_.size()) <= gaps) blocks_.resize(gaps + 1), pixels_.resize(gaps * Scale);
    float* __restrict blocks = blocks_.data(), * __restrict pixels = pixels_.data();

    const int width = int(coarse_.width);
    const Coarse::Between down = coarse_.between(y, int(coarse_.height));
    const float* upper = coarse_.data + (plane * coarse_.height + down.first) * width;
    const float* lower = coarse_.data + (plane * coarse_.height + down.second) * width;
    auto block = [&](int at) { return down.blend(upper[at], lower[at]); };
    const int inside = std::min(gaps + 1, width - first + 1);
    int i = 0;
    if (first == 0) blocks[i++] = block(0);
    for (; i < inside; ++i) blocks[i] = block(first - 1 + i);
    for (; i <= gaps; ++i) blocks[i] = block(width - 1);

    for (int gap = 0; gap < gaps; ++gap) {
      const float left = blocks[gap], rise = blocks[gap + 1] - left;
      UNROLL for (int x = 0; x < Scale; ++x) pixels[gap * Scale + x] =
          left + (x + 0.5f) / Scale * rise;
    }
    return pixels + begin + Scale / 2 - first * Scale;
  }

  const Coarse coarse_;
  std::vector<float> blocks_, pixels_;
};
