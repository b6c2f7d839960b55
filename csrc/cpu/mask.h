// Masks that are shifted and combined a word at a time.

// A bit for each pixel. Spare bits end each row, so the whole mask shifts as one string.
class Mask {
 public:
  Mask(int64_t height, int64_t width) : pitch_(width / 64 + 2), words_(height * pitch_) {}

  int64_t pitch() const { return pitch_; }
  uint64_t* row(int64_t y) { return words_.data() + y * pitch_; }
  const uint64_t* row(int64_t y) const { return words_.data() + y * pitch_; }
  bool any() const {
    return std::any_of(words_.begin(), words_.end(), [](auto w) { return w; });
  }

  // Merges each bit with the one of `other` that lies so far below it and to its right, or with
  // zero if there is none. `other` may be this mask.
  template <class Merge>
  NOINLINE void merge(const Mask& other, int down, int across, Merge merged) {
    const int64_t size = words_.size(), shift = across & 63;
    const int64_t ahead = down * pitch_ + (across - shift) / 64;
    const uint64_t* from = other.words_.data();
    auto word = [&](int64_t i) { return i >= 0 && i < size ? from[i] : 0; };
    // Parts are taken in the order that overwrites no word before it has been read.
    constexpr int64_t kPart = 256;
    const int64_t parts = ceil_div(size, kPart);
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t first = (ahead < 0 ? parts - 1 - part : part) * kPart, start = first + ahead;
      const int64_t count = std::min(kPart, size - first);
      uint64_t read[kPart + 1], *own = &words_[first];
      if (start >= 0 && start + count < size)
        std::copy_n(from + start, count + 1, read);
      else
        for (int64_t i = 0; i <= count; ++i) read[i] = word(start + i);
      for (int64_t i = 0; i < count; ++i)
        own[i] = merged(own[i], read[i] >> shift | read[i + 1] << 1 << (63 - shift));
    }
  }

  // Merges each bit with all those in the rectangle from it to so far below it and to its right,
  // or with those of them that lie `apart` from each other.
  template <class Merge>
  void sweep(int down, int across, Merge merged, int apart = 1) {
    sweep_along(down / apart, apart, 0, merged);
    sweep_along(across / apart, 0, apart, merged);
  }

 private:
  template <class Merge>
  void sweep_along(int length, int down, int across, Merge merged) {
    for (int done = 0, step; (step = std::min(done + 1, std::abs(length) - done)); done += step) {
      const int signed_step = length < 0 ? -step : step;
      merge(*this, down * signed_step, across * signed_step, merged);
    }
  }

  int64_t pitch_;
  std::vector<uint64_t> words_;
};

struct Both {
  INLINE uint64_t operator()(uint64_t a, uint64_t b) const { return a & b; }
};
struct Either {
  INLINE uint64_t operator()(uint64_t a, uint64_t b) const { return a | b; }
};
struct FirstOnly {
  INLINE uint64_t operator()(uint64_t a, uint64_t b) const { return a & ~b; }
};
struct Second {
  INLINE uint64_t operator()(uint64_t, uint64_t b) const { return b; }
};
