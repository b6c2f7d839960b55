// patchpca._cpu: the SIMD kernels for Python. It takes raw pointers and checks nothing.
#include "../binding.h"
#include "kernels.h"

#ifdef PATCHPCA_X86
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace patchpca {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

#ifdef PATCHPCA_X86
// Whether the processor has FMA and these `features` of CPUID's leaf 7, and the system saves these
// `registers`. __builtin_cpu_supports needs a runtime library, and under zig's it always says no.
bool supports(unsigned features, unsigned registers) {
  constexpr unsigned kBasics = bit_OSXSAVE | bit_AVX | bit_FMA;
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || (c & kBasics) != kBasics) return false;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & features) != features) return false;
  asm volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return (a & registers) == registers;
}
#endif

// Those that this processor runs, widest first.
const std::vector<InstructionSet>& instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#ifdef PATCHPCA_X86
    constexpr unsigned kYmm = 0x06, kZmm = 0xe6;  // bits of XCR0
    if (supports(bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512VL, kZmm))
      found.push_back({"avx512", &kAvx512});
    if (supports(bit_AVX2, kYmm)) found.push_back({"avx2", &kAvx2});
#endif
#ifdef __aarch64__
    found.push_back({"neon", &kPortable});
#else
    found.push_back({"portable", &kPortable});
#endif
    return found;
  }();
  return sets;
}

const Kernels* find_kernels(const char* name) {
  for (const auto& set : instruction_sets())
    if (std::strcmp(set.name, name) == 0) return set.kernels;
  PyErr_Format(PyExc_ValueError, "this processor cannot run the %s kernels", name);
  return nullptr;
}

// Faulting a large new result in 4 KiB at a time takes longer than filtering it.
void ask_for_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const auto begin = ceil_div(reinterpret_cast<uintptr_t>(data), kHuge) * kHuge;
  const auto end = reinterpret_cast<uintptr_t>(data + count) / kHuge * kHuge;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class Args, class Out = Target>
constexpr bool kHasTarget = false;
template <class Args>
constexpr bool kHasTarget<Args, decltype(Args::out)> = true;

template <class Args>
void prepare_result([[maybe_unused]] const Args& a) {
  if constexpr (kHasTarget<Args>)
    ask_for_huge_pages(a.out.data, a.in.batch * a.in.channels * a.out.height * a.out.width);
}
void prepare_result(const ReadInArgs& a) {
  if (a.planar) ask_for_huge_pages(a.planar, a.in.batch * a.in.channels * a.in.height * a.in.width);
}
void prepare_result(const BlendArgs& a) {
  ask_for_huge_pages(a.out, a.outputs * a.channels * a.height * a.width);
}

// (packed arguments, instruction set, address of torch_parallel_for, threads)
template <class Args, auto Kernel>
PyObject* call(PyObject*, PyObject* arguments) {
  PyObject* packed;
  const char* name;
  unsigned long long parallel_for;
  int threads;
  Args args;
  if (!PyArg_ParseTuple(arguments, "SsKi", &packed, &name, &parallel_for, &threads) ||
      !unpack(args, packed))
    return nullptr;
  const Kernels* kernels = find_kernels(name);
  if (!kernels) return nullptr;
  bool out_of_memory = false;
  PyThreadState* python = PyEval_SaveThread();
  try {
    prepare_result(args);
    (kernels->*Kernel)(args,
                       Pool{reinterpret_cast<decltype(Pool::parallel_for)>(parallel_for), threads});
  } catch (...) {  // see run_workers
    out_of_memory = true;
  }
  PyEval_RestoreThread(python);
  return out_of_memory ? PyErr_NoMemory() : none();
}

PyObject* list_instruction_sets(PyObject*, PyObject*) {
  const auto& sets = instruction_sets();
  PyObject* names = PyTuple_New(Py_ssize_t(sets.size()));
  for (size_t i = 0; names && i < sets.size(); ++i)
    PyTuple_SetItem(names, Py_ssize_t(i), Py_BuildValue("s", sets[i].name));
  return names;
}

PyObject* multiply_add_loop(PyObject*, PyObject* arguments) {
  long long rounds;
  if (!PyArg_ParseTuple(arguments, "L", &rounds)) return nullptr;
  PyThreadState* python = PyEval_SaveThread();
  const double done = instruction_sets().front().kernels->multiply_add_loop(rounds);
  PyEval_RestoreThread(python);
  return Py_BuildValue("d", done);
}

PyMethodDef methods[] = {
    {"stencil", call<StencilArgs, &Kernels::stencil>, METH_VARARGS, nullptr},
    {"shrink_fixed", call<ShrinkArgs<FixedRule>, &Kernels::shrink_fixed>, METH_VARARGS, nullptr},
    {"shrink_separable", call<SeparableArgs, &Kernels::shrink_separable>, METH_VARARGS, nullptr},
    {"read_in", call<ReadInArgs, &Kernels::read_in>, METH_VARARGS, nullptr},
    {"write_out", call<WriteOutArgs, &Kernels::write_out>, METH_VARARGS, nullptr},
    {"block_features", call<BlockFeatureArgs, &Kernels::block_features>, METH_VARARGS, nullptr},
    {"network", call<NetworkArgs, &Kernels::network>, METH_VARARGS, nullptr},
    {"restore_tone", call<ToneArgs, &Kernels::restore_tone>, METH_VARARGS, nullptr},
    {"classify", call<ClassifyArgs, &Kernels::classify>, METH_VARARGS, nullptr},
    {"constrain", call<ConstrainArgs, &Kernels::constrain>, METH_VARARGS, nullptr},
    {"separable_gradients", call<GradientArgs, &Kernels::separable_gradients>, METH_VARARGS,
     nullptr},
    {"blend", call<BlendArgs, &Kernels::blend>, METH_VARARGS, nullptr},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, nullptr},
    {"multiply_add_loop", multiply_add_loop, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition("_cpu", methods);

}  // namespace
}  // namespace patchpca

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create2(&patchpca::definition, PYTHON_ABI_VERSION); }
