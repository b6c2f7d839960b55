// How many warps of a kernel a multiprocessor holds, by NVIDIA's own calculator.
#include <cuda_occupancy.h>

extern "C" int resident_warps(int capability, int card_threads, int card_shared_bytes, int threads,
                              int registers, int shared_bytes) {
  cudaOccDeviceProp card;
  card.computeMajor = capability / 10;
  card.computeMinor = capability % 10;
  card.numSms = 1;
  card.warpSize = 32;
  card.maxThreadsPerBlock = 1024;
  card.maxThreadsPerMultiprocessor = card_threads;
  card.regsPerBlock = card.regsPerMultiprocessor = 1 << 16;
  card.sharedMemPerBlock = 48 << 10;
  card.sharedMemPerMultiprocessor = card_shared_bytes;
  card.reservedSharedMemPerBlock = 1 << 10;
  card.sharedMemPerBlockOptin = card_shared_bytes - card.reservedSharedMemPerBlock;

  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = threads;
  kernel.numRegs = registers;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  kernel.maxDynamicSharedSizeBytes = shared_bytes;
  kernel.numBlockBarriers = 16;  // the most that a block can have

  const cudaOccDeviceState state;
  cudaOccResult result;
  if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, threads,
                                              shared_bytes) != CUDA_OCC_SUCCESS)
    return -1;
  return result.activeBlocksPerMultiprocessor * threads / 32;
}
