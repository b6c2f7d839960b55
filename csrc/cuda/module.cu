// patchpca._cuda: launches the CUDA kernels for Python. It takes raw pointers and checks nothing.
#include "../binding.h"
#include "ptx.h"
// The kernels use whichever ptx.h came before them.
#include "pixels.h"
#include "shrink_fixed.h"
#include "shrink_separable.h"
#include "stencil.h"

namespace patchpca {
namespace {

// One launch on one stream of torch's current card. Keeps the first error.
class Device {
 public:
  int multiprocessors = 1;
  cudaError_t error = cudaSuccess;

  Device(int index, cudaStream_t stream) : stream_(stream) {
    keep(cudaSetDevice(index));
    keep(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
  }

  template <class... Args>
  void launch(void (*kernel)(Args...), int64_t blocks, int threads, int bytes, Args... args) {
    if (blocks == 0) return;
    if (blocks > INT32_MAX) keep(cudaErrorInvalidConfiguration);
    // Always the same limit, so that threads launching at once cannot lower each other's.
    if (bytes > 48 * 1024)
      keep(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedLimit));
    if (error == cudaSuccess) kernel<<<unsigned(blocks), threads, bytes, stream_>>>(args...);
    keep(cudaGetLastError());
  }

 private:
  void keep(cudaError_t status) {
    if (error == cudaSuccess) error = status;
  }

  cudaStream_t stream_;
};

// (packed arguments, device index, stream)
template <class Args>
PyObject* call(PyObject*, PyObject* arguments) {
  PyObject* packed;
  int index;
  unsigned long long stream;
  Args args;
  if (!PyArg_ParseTuple(arguments, "SiK", &packed, &index, &stream) || !unpack(args, packed))
    return nullptr;
  PyThreadState* python = PyEval_SaveThread();  // a launch waits when the card's queue is full
  Device device(index, reinterpret_cast<cudaStream_t>(stream));
  launch(args, device);
  PyEval_RestoreThread(python);
  if (device.error != cudaSuccess)
    return PyErr_Format(PyExc_RuntimeError, "CUDA error: %s", cudaGetErrorString(device.error));
  return none();
}

// (device index): why a kernel of this build does not load on that card, or None.
PyObject* probe(PyObject*, PyObject* arguments) {
  int index;
  if (!PyArg_ParseTuple(arguments, "i", &index)) return nullptr;
  // Loading may allocate, which would spoil a graph capture in any mode but the relaxed one.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaError_t error = cudaThreadExchangeStreamCaptureMode(&mode);
  if (error == cudaSuccess) {
    cudaFuncAttributes attributes;
    error = cudaSetDevice(index);
    if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, stencil_kernel<1, 2, 5>);
    cudaThreadExchangeStreamCaptureMode(&mode);
  }
  if (error == cudaSuccess) return none();
  cudaGetLastError();  // or the next launch, on another card, would report it
  return Py_BuildValue("s", cudaGetErrorString(error));
}

PyMethodDef methods[] = {
    {"stencil", call<StencilArgs>, METH_VARARGS, nullptr},
    {"shrink_fixed", call<ShrinkArgs<SplitRule>>, METH_VARARGS, nullptr},
    {"shrink_separable", call<SeparableWork>, METH_VARARGS, nullptr},
    {"read_in", call<ReadInArgs>, METH_VARARGS, nullptr},
    {"write_out", call<WriteOutArgs>, METH_VARARGS, nullptr},
    {"probe", probe, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition("_cuda", methods);

}  // namespace
}  // namespace patchpca

PyMODINIT_FUNC PyInit__cuda() {
  return PyModule_Create2(&patchpca::definition, PYTHON_ABI_VERSION);
}
