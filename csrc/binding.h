// What both Python modules need of CPython's limited API.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>

namespace patchpca {

// Fills `args` from the bytes that Python packed, or sets an exception.
template <class Args>
bool unpack(Args& args, const char* bytes, Py_ssize_t size) {
  if (size != sizeof(Args)) {
    PyErr_SetString(PyExc_RuntimeError, "patchpca's native module is out of date: reinstall it");
    return false;
  }
  std::memcpy(&args, bytes, sizeof(Args));
  return true;
}

}  // namespace patchpca
