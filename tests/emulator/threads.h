// CUDA's execution model on one CPU thread: a fiber per GPU thread, one block at a time.
//
// A warp runs on alone until it reaches a barrier, and a lane until it needs the others. That is
// the most hostile schedule that the hardware allows, so a missing barrier gives a wrong result.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
using std::max;
using std::min;

inline struct { unsigned x; } threadIdx, blockIdx, blockDim;

namespace emulator {

enum class Wait { kWarp, kTeam, kBlock, kDone, kForever };

struct Fiber {
  jmp_buf resume;
  Wait wait;
  unsigned exchanges;
};

constexpr int kMostThreads = 320, kStackBytes = 256 << 10;
inline Fiber fibers[kMostThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline char* shared;
inline unsigned team_threads;  // as the last team barrier gave it
inline int64_t products;       // on tensor cores

__attribute__((noinline)) inline void yield(Wait wait) {
  fibers[threadIdx.x].wait = wait;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

// ucontext only sets the stacks up: its own switch makes a system call.
__attribute__((noinline)) inline void start(unsigned thread) {
  static char stacks[kMostThreads][kStackBytes];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(
      &context,
      [] {
        for (;;) {
          yield(Wait::kDone);
          kernel();
        }
      },
      0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline bool agree(unsigned first, unsigned count) {
  return std::all_of(fibers + first, fibers + first + count,
                     [&](const Fiber& fiber) { return fiber.wait == fibers[first].wait; });
}

// Runs these threads to their next barrier. False if they disagree about a warp-wide instruction.
inline bool run_threads(unsigned first, unsigned count, bool backwards) {
  for (unsigned i = 0; i < count; i += 32) {
    const unsigned warp = first + (backwards ? count - 32 - i : i);
    do {
      for (unsigned lane = 0; lane < 32; ++lane) resume(warp + (backwards ? 31 - lane : lane));
      if (!agree(warp, 32)) return false;
    } while (fibers[warp].wait == Wait::kWarp);
  }
  return true;
}

// False if the threads disagree about a barrier too.
inline bool run_block(unsigned threads, bool backwards) {
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].exchanges = 0;
  team_threads = threads;
  do {
    if (!run_threads(0, threads, backwards)) return false;
    // The teams take turns, so one spoils any shared memory that both take for their own.
    for (bool waiting = true; std::exchange(waiting, false);)
      for (unsigned team = 0; team < threads; team += team_threads)
        if (fibers[team].wait == Wait::kTeam) {
          if (!agree(team, team_threads) || !run_threads(team, team_threads, backwards))
            return false;
          waiting = true;
        }
    if (!agree(0, threads) || fibers[0].wait == Wait::kForever) return false;
  } while (fibers[0].wait != Wait::kDone);
  return true;
}

// Every lane's `value`, once all have arrived. Two buffers let a lane go on to its next exchange.
template <class Value>
const Value* exchange(const Value& value) {
  static Value buffers[2][32];
  Value* all = buffers[fibers[threadIdx.x].exchanges++ % 2];
  all[threadIdx.x % 32] = value;
  yield(Wait::kWarp);
  return all;
}

struct Device {
  int multiprocessors;
  bool backwards;
  bool diverged = false;
  int shared_bytes = 0;

  template <class... Args>
  void launch(void (*function)(Args...), int64_t blocks, int threads, int bytes, Args... args) {
    kernel = [&] { function(args...); };
    blockDim.x = threads;
    shared_bytes = std::max(shared_bytes, bytes);
    for (int thread = 0; thread < threads; ++thread) start(thread);
    for (blockIdx.x = 0; blockIdx.x < blocks && !diverged; ++blockIdx.x) {
      // Exactly as large as asked, for ASan, and full of NaN.
      std::vector<char> memory(bytes, char(0xff));
      shared = memory.data();
      diverged = !run_block(threads, backwards);
    }
  }
};

}  // namespace emulator

inline void __syncthreads() { emulator::yield(emulator::Wait::kBlock); }
inline void __syncwarp() { emulator::yield(emulator::Wait::kWarp); }
inline float __ldg(const float* from) { return *from; }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }
