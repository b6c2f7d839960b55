// The part of CPython's stable ABI that our modules use. It is the same in every version and on
// every system, whereas Python.h describes one installation. So a module can be built for another
// system, and for a Python that comes without headers, such as ComfyUI's portable one.
#pragma once
#include <cstddef>

// setup.py reads the names after PYTHON_API, to link them to python3.dll.
#ifdef _WIN32
#define PYTHON_API extern __attribute__((dllimport))
#define PyMODINIT_FUNC extern "C" __attribute__((dllexport)) PyObject*
#else
#define PYTHON_API extern
#define PyMODINIT_FUNC extern "C" __attribute__((visibility("default"))) PyObject*
#endif

extern "C" {

using Py_ssize_t = std::ptrdiff_t;
struct PyObject;
struct PyThreadState;

constexpr int METH_VARARGS = 1, METH_NOARGS = 4, PYTHON_ABI_VERSION = 3;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* module, PyObject* arguments);
  int flags;
  const char* doc;
};

struct PyModuleDef {
  PyModuleDef(const char* name, PyMethodDef* methods) : name(name), methods(methods) {}

  Py_ssize_t references = 1;
  void* filled_in_by_python[4] = {};
  const char *name, *doc = nullptr;
  Py_ssize_t state_size = 0;
  PyMethodDef* methods;
  void* slots_and_hooks[4] = {};
};

PYTHON_API PyObject* PyExc_RuntimeError;
PYTHON_API PyObject* PyExc_ValueError;

PYTHON_API PyObject* PyModule_Create2(PyModuleDef*, int abi_version);
PYTHON_API int PyArg_ParseTuple(PyObject*, const char* format, ...);
PYTHON_API int PyBytes_AsStringAndSize(PyObject*, char** bytes, Py_ssize_t* size);
PYTHON_API PyObject* Py_BuildValue(const char* format, ...);
PYTHON_API PyObject* PyTuple_New(Py_ssize_t size);
PYTHON_API int PyTuple_SetItem(PyObject*, Py_ssize_t index, PyObject* item);
PYTHON_API PyObject* PyErr_Format(PyObject* type, const char* format, ...);
PYTHON_API PyObject* PyErr_NoMemory();
PYTHON_API PyThreadState* PyEval_SaveThread();
PYTHON_API void PyEval_RestoreThread(PyThreadState*);
}
