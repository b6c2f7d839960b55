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

// Runs nothing, and notes how the last kernel of a call would be launched.
struct Planned {
  int multiprocessors;
  int blocks, threads, shared_bytes;
  int rows;  // of patches, that a tile marches down

  template <class Kernel, class... Args>
  void launch(Kernel, int64_t count, int threads_in_block, int bytes, Args... args) {
    blocks = int(count), threads = threads_in_block, shared_bytes = bytes;
    (note(args), ...);
  }
  void note(const BandPlan& plan) { rows = plan.tile_rows + plan.reach; }
  void note(const CellPlan& plan) { rows = plan.tile_rows + 1; }
  template <class Other>
  void note(const Other&) {}
};

template <class Args>
void plan(const char* bytes, Planned* record) {
  Args args;
  std::memcpy(&args, bytes, sizeof args);
  launch(args, *record);
}

extern "C" {
void plan_shrink_fixed(const char* bytes, Planned* record) {
  plan<ShrinkArgs<SplitRule>>(bytes, record);
}
void plan_shrink_separable(const char* bytes, Planned* record) {
  plan<SeparableWork>(bytes, record);
}
int take_products() { return int(std::exchange(emulator::products, 0)); }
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
