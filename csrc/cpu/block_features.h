// The estimator's inputs, from the statistics of each plane's blocks: `features` in
// patchpca/noise/estimator.py.

// The median of each channel's levels, or the highest of those where a channel has none.
float find_levels(const BlockFeatureArgs& a) {
  float top = -std::numeric_limits<float>::infinity();
  std::vector<float> known;
  for (int c = 0; c < a.channels; ++c) {
    known.clear();
    for (int64_t at = c; at < a.count * a.channels; at += a.channels)
      if (!std::isnan(a.level[at])) known.push_back(a.level[at]);
    const auto middle = known.begin() + known.size() / 2;
    std::nth_element(known.begin(), middle, known.end());
    a.levels[c] = known.empty() ? kNan : *middle;
    top = std::max(top, a.levels[c]);
  }
  for (int c = 0; c < a.channels; ++c)
    if (std::isnan(a.levels[c])) a.levels[c] = top;
  return top;
}

template <class T>
void plane_features(BlockFeatureArgs a, int64_t plane) {
  const int channels = int(a.channels), count = int(a.count);
  const int energies = channels * (kSpectral + kLocal + 1) + 4, width = energies + kShapes + 2;
  const int64_t first = plane * count;
  a.spectral += first * channels * kSpectral, a.local += first * channels * kLocal;
  a.level += first * channels, a.shapes += first * kShapes;
  a.features += first * width, a.levels += plane * channels;
  const float top = find_levels(a);
  auto values = [&](int block) {
    return static_cast<const T*>(a.values) + (first + block) * (channels + 2);
  };
  T* brightness = static_cast<T*>(a.brightness) + first;
  T lowest = std::numeric_limits<T>::infinity(), highest = -lowest;
  int usable = 0;
  for (int block = 0; block < count; ++block) {
    brightness[block] = std::accumulate(values(block), values(block) + channels, T(0)) / channels;
    usable += !std::isnan(brightness[block]);
    lowest = std::min(lowest, values(block)[channels]);
    highest = std::max(highest, values(block)[channels + 1]);
  }
  for (int block = 0; block < count; ++block) {
    float *const row = a.features + block * width, *to = row;
    const T own = brightness[block], low = values(block)[channels],
            high = values(block)[channels + 1];
    if (std::isnan(own)) {
      std::fill_n(row, width, 0.0f);
      continue;
    }
    for (int i = 0; i < channels * kSpectral; ++i)
      *to++ = a.spectral[block * channels * kSpectral + i] - top;
    for (int c = 0; c < channels; ++c)
      for (int i = 0; i < kLocal; ++i)
        *to++ = a.local[(block * channels + c) * kLocal + i] - a.levels[c];
    for (const T gap : {low - lowest, highest - high, own - lowest, highest - own})
      *to++ = gap > 0 ? 2 * float(std::log(gap)) - top - 2 : -kLargestValue;
    for (int c = 0; c < channels; ++c) *to++ = a.levels[c] - top;
    for (int i = 0; i < energies; ++i) row[i] = std::min(std::max(row[i], -14.0f), 10.0f) / 3;
    to = std::copy_n(a.shapes + block * kShapes, kShapes, to);
    int darker = 0;
    for (int other = 0; other < count; ++other) darker += brightness[other] < own;
    const float rank = float(2 * darker) / usable - 1;
    to[0] = rank, to[1] = rank * rank;
  }
}

void block_features(const BlockFeatureArgs& a, const Pool& pool) {
  auto run = [&](auto type) {
    using T = decltype(type);
    run_workers(pool, ceil_div<int64_t>(a.planes * a.count, kLanes), [&](Tasks& tasks) {
      StatisticsWorker<T> worker(a);
      for (int64_t task; tasks.take(task);) worker(task * kLanes);
    });
    run_workers(pool, a.planes, [&](Tasks& tasks) {
      for (int64_t plane; tasks.take(plane);) plane_features<T>(a, plane);
    });
  };
  a.is_double ? run(double{}) : run(float{});
}
