// Fast Fourier transforms of one line for each lane, and the transposition that turns from the
// columns of a tile to its rows.

struct Complex {
  Vec re, im;

  INLINE Complex() {}
  INLINE Complex(Vec re, Vec im) : re(re), im(im) {}
  // Left to itself, GCC copies a struct in pieces of half a vector, which stalls the next load.
  INLINE Complex(const Complex& other) : re(other.re), im(other.im) {}
  INLINE void operator=(const Complex& other) { re = other.re, im = other.im; }
};
INLINE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
INLINE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
INLINE Complex operator*(Complex a, float b) { return {a.re * b, a.im * b}; }
INLINE Complex times_i(Complex a) { return {-a.im, a.re}; }

// A point on the unit circle.
struct Turn {
  float cos, sin;

  template <bool Back>
  INLINE Complex of(Complex a) const {
    if (Back) return {a.re * cos + a.im * sin, a.im * cos - a.re * sin};
    return {a.re * cos - a.im * sin, a.im * cos + a.re * sin};
  }
};

// The first `count` multiples of a whole turn over `parts`.
std::vector<Turn> turns(int count, int parts) {
  std::vector<Turn> result(count);
  constexpr double kTurn = 6.283185307179586;
  const double step_cos = std::cos(kTurn / parts), step_sin = std::sin(kTurn / parts);
  double cos = 1, sin = 0;
  for (Turn& turn : result) {
    turn = {float(cos), float(sin)};
    sin = sin * step_cos + std::exchange(cos, cos * step_cos - sin * step_sin) * step_sin;
  }
  return result;
}

// In place: x[k] becomes Σ_r x[r] exp(2πi rk / Radix).
template <int Radix>
INLINE void small_transform(Complex* x) {
  if constexpr (Radix % 2 == 0) {
    constexpr int kHalf = Radix / 2;
    Complex even[kHalf], odd[kHalf];
    UNROLL for (int r = 0; r < kHalf; ++r) even[r] = x[2 * r], odd[r] = x[2 * r + 1];
    small_transform<kHalf>(even), small_transform<kHalf>(odd);
    UNROLL for (int k = 0; k < kHalf; ++k) {
      if (8 * k / Radix % 2) odd[k] = (odd[k] + times_i(odd[k])) * std::sqrt(0.5f);
      if (4 * k >= Radix) odd[k] = times_i(odd[k]);
      x[k] = even[k] + odd[k], x[k + kHalf] = even[k] - odd[k];
    }
  } else if constexpr (Radix == 3) {
    const Complex sum = x[1] + x[2], real = x[0] - sum * 0.5f;
    const Complex imaginary = times_i((x[1] - x[2]) * 0.866025403784f);
    x[0] = x[0] + sum, x[1] = real + imaginary, x[2] = real - imaginary;
  } else if constexpr (Radix == 5) {
    constexpr float kCos[] = {0.309016994375f, -0.809016994375f};
    constexpr float kSin[] = {0.951056516295f, 0.587785252292f, -0.951056516295f};
    const Complex sum[] = {x[1] + x[4], x[2] + x[3]}, gap[] = {x[1] - x[4], x[2] - x[3]};
    UNROLL for (int k = 0; k < 2; ++k) {
      const Complex real = x[0] + sum[0] * kCos[k] + sum[1] * kCos[1 - k];
      const Complex imaginary = times_i(gap[0] * kSin[k] + gap[1] * kSin[k + 1]);
      x[1 + k] = real + imaginary, x[4 - k] = real - imaginary;
    }
    x[0] = x[0] + sum[0] + sum[1];
  }
}

// The frequencies come out in a scrambled order, which the way back expects. A filter does not
// care, so they are never sorted. There and back multiplies by the length.
class Fourier {
 public:
  // The length is a multiple of 4, with no prime factor above 5.
  explicit Fourier(int length) : length_(length), turns_(turns(length, length)) {
    for (int span = length; span > 1; span /= stages_.back().radix) {
      const int even = __builtin_ctz(span) % 3 ? 4 : 8;
      stages_.push_back({span, span % 5 == 0 ? 5 : span % 3 == 0 ? 3 : even});
    }
  }

  void forward(Complex* line) const {
    for (auto stage = stages_.begin(); stage != stages_.end(); ++stage) run<false>(line, *stage);
  }
  void back(Complex* line) const {
    for (auto stage = stages_.rbegin(); stage != stages_.rend(); ++stage) run<true>(line, *stage);
  }

 private:
  struct Stage {
    int span, radix;
  };

  template <bool Back>
  void run(Complex* line, Stage stage) const {
    if (stage.radix == 3) butterflies<3, Back>(line, stage.span);
    if (stage.radix == 4) butterflies<4, Back>(line, stage.span);
    if (stage.radix == 5) butterflies<5, Back>(line, stage.span);
    if (stage.radix == 8) butterflies<8, Back>(line, stage.span);
  }

  template <int Radix, bool Back>
  NOINLINE void butterflies(Complex* line, int span) const {
    const int64_t gap = span / Radix, groups = length_ / span;
    const Turn* turns = turns_.data();
    auto butterfly = [&](Complex * at, int64_t turn, bool turned) __attribute__((always_inline)) {
      Complex x[Radix];
      UNROLL for (int r = 0; r < Radix; ++r) {
        x[r] = Back && turned && r ? turns[turn * r].of<true>(at[r * gap]) : at[r * gap];
      }
      small_transform<Radix>(x);
      UNROLL for (int k = 0; k < Radix; ++k) {
        const Complex value = x[Back ? (Radix - k) % Radix : k];
        at[k * gap] = !Back && turned && k ? turns[turn * k].of<false>(value) : value;
      }
    };
    for (Complex *first = line, *end = line + length_; first < end; first += span) {
      butterfly(first, 0, false);
      for (int64_t j = 1; j < gap; ++j) butterfly(first + j, j * groups, true);
    }
  }

  int length_;
  std::vector<Turn> turns_;
  std::vector<Stage> stages_;
};

// Which lane of a pair of vectors goes to `lane` of the first or the second, in the round of a
// transposition that pairs vectors `gap` apart. Each pattern is one instruction on x86 and Arm.
constexpr int exchanged(int lane, int gap, bool second) {
  if (gap < 4) return lane / 4 * 4 + lane % 4 / 2 + 2 * second + lane % 2 * kLanes;
  return (lane & gap ? lane - gap + kLanes : lane) + gap * second;
}

template <int Gap, bool Second, int... Lane>
INLINE Vec exchange(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, exchanged(Lane, Gap, Second)...);
#else
  return __builtin_shuffle(a, b, Bits{exchanged(Lane, Gap, Second)...});
#endif
}

template <int Gap = kLanes / 2>
INLINE void transpose(Vec* square) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Gap) continue;
    const Vec a = square[i], b = square[i + Gap];
    square[i] = exchange<Gap, false>(a, b, kEach),
    square[i + Gap] = exchange<Gap, true>(a, b, kEach);
  }
  if constexpr (Gap > 1) transpose<Gap / 2>(square);
}

// Lane j of to[i] becomes lane i of from[j], for kLanes of each.
NOINLINE void transpose(Complex* to, const Complex* from) {
  UNROLL for (Vec Complex::*part : {&Complex::re, &Complex::im}) {
    Vec square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = from[i].*part;
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) to[i].*part = square[i];
  }
}
