// The CPU kernels, compiled once per instruction set.
#pragma once
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <numeric>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "../args.h"
#include "step_args.h"

#if defined(__x86_64__)
#define PATCHPCA_X86 1
#endif

namespace patchpca {

// torch's thread pool, through the address of torch_parallel_for.
struct Pool {
  using Body = void (*)(int64_t begin, int64_t end, void* context);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Body body, void* context);
  int threads;
};

// Hands out task numbers, so that a thread that is held up does not hold up the call.
class Tasks {
 public:
  explicit Tasks(int64_t count) : count_(count) {}
  int64_t count() const { return count_; }
  bool take(int64_t& task) {
    return (task = next_.fetch_add(1, std::memory_order_relaxed)) < count_;
  }

 private:
  int64_t count_;
  std::atomic<int64_t> next_{0};
};

// Runs `worker(tasks)` once on each thread. Throws std::bad_alloc if any of them threw.
// Only allocating can throw. It is not caught by type: on macOS a wheel's `new` may be the
// system's, whose bad_alloc is not that of the wheel's own C++ library.
template <class Worker>
void run_workers(const Pool& pool, int64_t task_count, Worker worker) {
  Tasks tasks(task_count);
  const int64_t threads = std::min<int64_t>(pool.threads, task_count);
  if (threads <= 1) return worker(tasks);
  std::atomic<bool> failed{false};
  auto guarded = [&] {
    try {
      worker(tasks);
    } catch (...) {
      failed = true;
    }
  };
  auto body = [](int64_t, int64_t, void* context) {
    (*static_cast<decltype(guarded)*>(context))();
  };
  if (pool.parallel_for(0, threads, 1, body, &guarded) != 0 || failed) throw std::bad_alloc();
}

// Floats on a cache line's boundary.
class Buffer {
 public:
  explicit Buffer(int64_t size, bool zeroed = true) : storage_(new float[size + 16]) {
    data_ = storage_.get() + (-reinterpret_cast<uintptr_t>(storage_.get()) % 64) / sizeof(float);
    if (zeroed) std::fill_n(data_, size, 0.0f);
  }
  operator float*() const { return data_; }

 private:
  std::unique_ptr<float[]> storage_;
  float* data_;
};

struct Kernels {
  void (*stencil)(const StencilArgs&, const Pool&);
  void (*shrink_fixed)(const ShrinkArgs<FixedRule>&, const Pool&);
  void (*shrink_separable)(const SeparableArgs&, const Pool&);
  void (*read_in)(const ReadInArgs&, const Pool&);
  void (*write_out)(const WriteOutArgs&, const Pool&);
  void (*block_features)(const BlockFeatureArgs&, const Pool&);
  void (*network)(const NetworkArgs&, const Pool&);
  void (*restore_tone)(const ToneArgs&, const Pool&);
  void (*classify)(const ClassifyArgs&, const Pool&);
  void (*constrain)(const ConstrainArgs&, const Pool&);
  void (*separable_gradients)(const GradientArgs&, const Pool&);
  void (*blend)(const BlendArgs&, const Pool&);
  double (*multiply_add_loop)(int64_t rounds);  // returns how many it did
};

extern const Kernels kAvx512, kAvx2, kPortable;

}  // namespace patchpca
