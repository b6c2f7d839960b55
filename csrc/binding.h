// What both Python modules need.
#pragma once
#include <cstring>

#include "stable_abi.h"

namespace patchpca {

inline PyObject* none() { return Py_BuildValue(""); }

// Fills `args` from the bytes that Python packed, or sets an exception.
template <class Args>
bool unpack(Args& args, PyObject* packed) {
  char* bytes;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(packed, &bytes, &size)) return false;
  if (size != sizeof(Args)) {
    PyErr_Format(PyExc_RuntimeError, "patchpca's native module is out of date: reinstall it");
    return false;
  }
  std::memcpy(&args, bytes, sizeof(Args));
  return true;
}

}  // namespace patchpca
