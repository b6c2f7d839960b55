// The CUDA kernels and their launch plans, built for the CPU and called through ctypes.
#include "ptx.h"
// The kernels use whichever ptx.h came before them.
#include "cuda/pixels.h"
#include "cuda/shrink_fixed.h"
#include "cuda/shrink_separable.h"
#include "cuda/stencil.h"

using namespace patchpca;

// Returns the shared memory that the launch asked for, or −1 if its threads diverged.
template <class Args>
int run(const char* bytes, int multiprocessors, int backwards) {
  Args args;
  std::memcpy(&args, bytes, sizeof args);
  emulator::Device device{multiprocessors, bool(backwards)};
  launch(args, device);
  return device.diverged ? -1 : device.shared_bytes;
}

// Runs nothing, and notes how the fixed rule's main kernel would be launched.
struct FixedLaunch {
  int multiprocessors;
  int warps, width, rows, tiles, chunks, analysis_steps, column_steps;

  template <class Kernel>
  void launch(Kernel, int64_t, int, int, SplitRule, Steps, int) {}

  template <class Kernel>
  void launch(Kernel, int64_t blocks, int, int, ShrinkArgs<SplitRule>, BandPlan plan, Steps steps) {
    warps = int(blocks) * plan.warps;
    width = plan.width;
    rows = plan.tile_rows + plan.reach;
    tiles = steps.tiles;
    chunks = steps.chunks;
    analysis_steps = steps.analysis;
    column_steps = steps.per_column;
  }
};

// The same for the separable rule.
struct SeparableLaunch {
  int multiprocessors;
  int warps, tile_rows, shared_bytes;

  template <class Kernel>
  void launch(Kernel, int64_t, int, int, SeparableWork) {}

  template <class Kernel>
  void launch(Kernel, int64_t blocks, int, int bytes, SeparableWork, CellPlan plan) {
    warps = int(blocks) * plan.warps;
    tile_rows = plan.tile_rows;
    shared_bytes = bytes;
  }
};

template <class Args, class Record>
void plan(const char* bytes, Record* record) {
  Args args;
  std::memcpy(&args, bytes, sizeof args);
  launch(args, *record);
}

extern "C" {
void plan_shrink_fixed(const char* bytes, FixedLaunch* record) {
  plan<ShrinkArgs<SplitRule>>(bytes, record);
}
void plan_shrink_separable(const char* bytes, SeparableLaunch* record) {
  plan<SeparableWork>(bytes, record);
}
uint32_t tf32_bits(uint32_t bits) { return round_to_tf32(__uint_as_float(bits)); }

#define KERNEL(name, Args)                                          \
  int name(const char* bytes, int multiprocessors, int backwards) { \
    return run<Args>(bytes, multiprocessors, backwards);            \
  }
KERNEL(stencil, StencilArgs)
KERNEL(shrink_fixed, ShrinkArgs<SplitRule>)
KERNEL(shrink_separable, SeparableWork)
KERNEL(read_in, ReadInArgs)
KERNEL(write_out, WriteOutArgs)
}
