// The small networks of the noise estimate and of the tone correction. A lane is one row of inputs.

template <int Outputs, class Finish>
INLINE void dense_block(const Layer& layer, int first, const float* strips, Finish finish) {
  Block<Outputs> block;
  const int64_t inputs = layer.inputs;
  const float* weight = layer.weight + first * inputs;
  for (int64_t i = 0; i < inputs; ++i)
    block.add(strips + i * kStrip, [&](int o) { return weight[o * inputs + i]; });
  UNROLL for (int o = 0; o < Outputs; ++o) {
    UNROLL for (int v = 0; v < kVectors; ++v)
        finish((first + o) * kStrip + v * kLanes, block.sum[o][v] + layer.bias[first + o]);
  }
}

// `from` has a strip for each input, and `to` gets one for each output.
template <class Activation>
NOINLINE void dense(float* to, const Layer& layer, const float* from, Activation activation) {
  auto finish = [&](int at, Vec sum) { store(to + at, activation(sum)); };
  int o = 0;
  for (; o + 4 <= layer.outputs; o += 4) dense_block<4>(layer, o, from, finish);
  for (; o < layer.outputs; ++o) dense_block<1>(layer, o, from, finish);
}

struct Identity {
  INLINE Vec operator()(Vec x) const { return x; }
};
struct Relu {
  INLINE Vec operator()(Vec x) const { return at_least(x, 0); }
};
struct Silu {
  INLINE Vec operator()(Vec x) const { return x / (1.0f + exponential(-x)); }
};

// The rows are added in order, so the thread count changes no bit.
void pool_outputs(const NetworkArgs& a, const float* outputs, int64_t plane) {
  const int64_t pitch = a.last.outputs, values = pitch - a.heads;
  const bool* usable = a.usable + plane * a.count;
  outputs += plane * a.count * pitch;
  const Buffer weights(a.count + kLanes);
  for (int head = 0; head < a.heads; ++head) {
    float highest = -kLargestValue, total = 0;
    for (int64_t row = 0; row < a.count; ++row) {
      weights[row] = usable[row] ? outputs[row * pitch + head] : -kLargestValue;
      highest = std::max(highest, weights[row]);
    }
    for (int64_t row = 0; row < a.count; row += kLanes) {
      const Vec score = load(weights + row) - highest;
      store(weights + row, score > -40.0f ? exponential(score) : Vec{});  // no slow denormals
    }
    float* __restrict means = a.out + (plane * a.heads + head) * values;
    std::fill_n(means, values, 0.0f);
    for (int64_t row = 0; row < a.count; ++row) {
      const float weight = weights[row], *from = outputs + row * pitch + a.heads;
      total += weight;
      for (int i = 0; i < values; ++i) means[i] += weight * from[i];
    }
    for (int i = 0; i < values; ++i) means[i] /= total;
  }
}

void network(const NetworkArgs& a, const Pool& pool) {
  const int64_t inputs = a.first.inputs, outputs = a.last.outputs, total = a.planes * a.count;
  const Buffer unpooled(a.usable ? total * outputs : 0, false);
  float* out = a.usable ? unpooled : a.out;
  run_workers(pool, ceil_div<int64_t>(total, kStrip), [&](Tasks& tasks) {
    const Buffer seen(a.last.inputs * kStrip), hidden(a.first.outputs * kStrip, false),
        found(outputs * kStrip, false);
    for (int64_t task; tasks.take(task);) {
      const int64_t first = task * kStrip, rows = std::min<int64_t>(kStrip, total - first);
      for (int row = 0; row < rows; ++row)
        for (int i = 0; i < inputs; ++i)
          seen[i * kStrip + row] = a.rows[(first + row) * inputs + i];
      dense(hidden, a.first, seen, Silu());
      dense(seen + inputs * kStrip, a.second, hidden, Silu());
      dense(found, a.last, seen, Identity());
      for (int row = 0; row < rows; ++row)
        for (int o = 0; o < outputs; ++o)
          out[(first + row) * outputs + o] = found[o * kStrip + row];
    }
  });
  if (!a.usable) return;
  run_workers(pool, a.planes, [&](Tasks& tasks) {
    for (int64_t plane; tasks.take(plane);) pool_outputs(a, out, plane);
  });
}
