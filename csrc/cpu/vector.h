// Vectors, and the register-blocked product that every kernel spends its time in.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
// The rounds of the next loop write to different places, so they may be vectorised.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"  // for those whose stride is not a constant
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define NOINLINE __attribute__((noinline))
// Lambdas that fetch and take the vectors of a transform.
#define GET(i) [&](int i) __attribute__((always_inline))
#define PUT(i, value) [&](int i, Vec value) __attribute__((always_inline))

constexpr int kLanes = PATCHPCA_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = int32_t __attribute__((vector_size(4 * kLanes)));

// A block of 6 outputs by kVectors accumulators, with its inputs, fills the register file.
constexpr int kOutputs = 6;
constexpr int kVectors = PATCHPCA_REGISTERS / 8;
constexpr int kStrip = kVectors * kLanes;

INLINE Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
INLINE void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }
INLINE void add(float* to, Vec v) { store(to, load(to) + v); }
INLINE Vec splat(float value) { return value - Vec{}; }
// Both pass on a NaN in `a`.
INLINE Vec at_most(Vec a, float limit) { return splat(limit) < a ? splat(limit) : a; }
INLINE Vec at_least(Vec a, float limit) { return splat(limit) > a ? splat(limit) : a; }

INLINE Vec magnitude(Vec a) { return (Vec)((Bits)a & 0x7fffffff); }

// a / b for a finite b ≥ 1, to within two roundings.
INLINE Vec quotient(Vec a, Vec b) {
#ifdef PATCHPCA_RECIPROCAL  // a Newton step on its estimate keeps the divider free
  const Vec guess = PATCHPCA_RECIPROCAL(b), rough = a * guess;
  return rough + rough * (1.0f - b * guess);
#else
  return a / b;
#endif
}

INLINE Vec root(Vec a) {
#ifdef PATCHPCA_ROOT
  return PATCHPCA_ROOT(a);
#else
  UNROLL for (int lane = 0; lane < kLanes; ++lane) a[lane] = __builtin_sqrtf(a[lane]);
  return a;
#endif
}

// A bit for each lane of a comparison, with the first lane's lowest.
INLINE uint32_t lane_bits(Bits truths) {
#ifdef PATCHPCA_LANE_BITS
  return PATCHPCA_LANE_BITS(truths);
#else
  uint32_t bits = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) bits |= truths[lane] & 1 << lane;
  return bits;
#endif
}

// Calls `body` with a small count as a constant, which lets the compiler unroll and vectorise.
template <class Body>
INLINE void with_constant(int count, Body body) {
  if (count == 1) return body(std::integral_constant<int, 1>());
  if (count == 2) return body(std::integral_constant<int, 2>());
  if (count == 3) return body(std::integral_constant<int, 3>());
  if (count == 4) return body(std::integral_constant<int, 4>());
  body(count);
}

// The logarithm of positive normal numbers: 2 atanh((m − 1)/(m + 1)) for a mantissa m near 1.
INLINE Vec logarithm(Vec x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Bits exponent = ((Bits)x - kRootHalf) >> 23;
  const Vec m = (Vec)((Bits)x - exponent * (1 << 23));
  const Vec s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
  const Vec series = 2.0f + s2 * (2.0f / 3 + s2 * (2.0f / 5 + s2 * (2.0f / 7 + s2 * (2.0f / 9))));
  return __builtin_convertvector(exponent, Vec) * 0.69314718056f + s * series;
}

// The exponential, as a power of two times a Taylor series. It is level beyond ±60.
INLINE Vec exponential(Vec x) {
  x = at_least(at_most(x, 60), -60);
  const Bits biased = __builtin_convertvector(x * 1.44269504089f + 127.5f, Bits);
  const Vec power = __builtin_convertvector(biased - 127, Vec);
  const Vec rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // log 2, in two parts
  Vec series = splat(1);
  UNROLL for (int order = 7; order > 0; --order) series = 1.0f + series * (rest * (1.0f / order));
  return series * (Vec)(biased << 23);
}

template <int Outputs>
struct Block {
  Vec sum[Outputs][kVectors] = {};

  // sum[o] += weight(o) · strip, but −= for the outputs from `Positive` on.
  template <int Positive = Outputs, class Weight>
  INLINE void add(const float* strip, Weight weight) {
    Vec in[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) in[v] = load(strip + v * kLanes);
    UNROLL for (int o = 0; o < Outputs; ++o) {
      const Vec w = splat(weight(o));
      UNROLL for (int v = 0; v < kVectors; ++v) sum[o][v] +=
          o < Positive ? w * in[v] : -(w * in[v]);
    }
  }
};

template <int Outputs, class Input, class Finish>
INLINE void product_block(const float* weights, int64_t pitch, int first, int inputs, Input input,
                          Finish finish) {
  Block<Outputs> block;
  weights += first;
  for (int i = 0; i < inputs; ++i, weights += pitch)
    block.add(input(i), [&](int o) { return weights[o]; });
  UNROLL for (int o = 0; o < Outputs; ++o) {
    UNROLL for (int v = 0; v < kVectors; ++v) finish(first + o, v * kLanes, block.sum[o][v]);
  }
}

// For each output o, Σ_i weights[i · pitch + o] · input(i)[0 .. kStrip), handed a vector at a time
// to finish(o, lane, sum).
template <class Input, class Finish>
INLINE void product(const float* weights, int64_t pitch, int outputs, int inputs, Input input,
                    Finish finish) {
  int o = 0;
  for (; outputs - o >= kOutputs && outputs - o != 8; o += kOutputs)
    product_block<kOutputs>(weights, pitch, o, inputs, input, finish);
  for (; outputs - o >= 4; o += 4) product_block<4>(weights, pitch, o, inputs, input, finish);
  for (int left = 0; left < 3 && o < outputs; ++left, ++o)
    product_block<1>(weights, pitch, o, inputs, input, finish);
}

// Inputs for `product` that lie a fixed distance apart.
struct Strips {
  const float* first;
  int64_t pitch = kStrip;
  INLINE const float* operator()(int i) const { return first + i * pitch; }
};

// A `finish` for `product` that only stores.
struct StoreStrips {
  float* first;
  int64_t pitch = kStrip;
  INLINE void operator()(int o, int lane, Vec sum) const { store(first + o * pitch + lane, sum); }
};

#define FINISH(o, lane, sum) [&](int o, int lane, Vec sum) __attribute__((always_inline))
#define EACH_VECTOR(lane) UNROLL for (int lane = 0; lane < kStrip; lane += kLanes)

Buffer transposed(const float* matrix, int64_t rows, int64_t cols) {
  Buffer result(rows * cols, false);
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t c = 0; c < cols; ++c) result[c * rows + r] = matrix[r * cols + c];
  return result;
}

// The machine's peak, for benchmarks: independent multiply-adds that never leave the registers.
double multiply_add_loop(int64_t rounds) {
  constexpr int kChains = 12;
  volatile float opaque = 0.5f;
  const Vec factor = splat(opaque);
  Vec chain[kChains];
  UNROLL for (int i = 0; i < kChains; ++i) chain[i] = splat(opaque + i);
  for (int64_t round = 0; round < rounds; ++round) {
    UNROLL for (int i = 0; i < kChains; ++i) chain[i] = chain[i] * factor + factor;
  }
  UNROLL for (int i = 1; i < kChains; ++i) chain[0] += chain[i];
  opaque = chain[0][0];
  return double(rounds) * kChains * kLanes;
}
