// The CUDA kernels and their launch plans, built for the CPU and called through ctypes.
#include "ptx.h"
// The kernels use whichever ptx.h came before them.
#include "cuda/shrink_adaptive.h"
#include "cuda/shrink_fixed.h"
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

extern "C" {
void plan_fixed(const char* bytes, FixedLaunch* record) {
  ShrinkArgs<SplitRule> args;
  std::memcpy(&args, bytes, sizeof args);
  launch(args, *record);
}
uint32_t tf32_bits(uint32_t bits) { return round_to_tf32(__uint_as_float(bits)); }
int stencil(const char* bytes, int multiprocessors, int backwards) {
  return run<StencilArgs>(bytes, multiprocessors, backwards);
}
int shrink_fixed(const char* bytes, int multiprocessors, int backwards) {
  return run<ShrinkArgs<SplitRule>>(bytes, multiprocessors, backwards);
}
int shrink_adaptive(const char* bytes, int multiprocessors, int backwards) {
  return run<ShrinkArgs<AdaptiveRule>>(bytes, multiprocessors, backwards);
}
}
