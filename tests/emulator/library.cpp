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

extern "C" {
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
