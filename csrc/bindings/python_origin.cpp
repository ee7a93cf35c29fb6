// A thread's own frames, and their code objects, cannot change while it is inside a call. So they
// can be read without the GIL, though only through CPython's internal header.

#include "bindings/python_origin.h"

#include <Python.h>

#if PY_VERSION_HEX < 0x030D0000
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE

#include <string_view>

namespace memstow {
namespace {

// The bytes are UTF-8, with "?" for whatever is not ASCII: converting would need the GIL.
std::string path_of(const PyCodeObject* code) {
  PyObject* const name = code->co_filename;
  const auto length = static_cast<std::size_t>(PyUnicode_GET_LENGTH(name));
  if (PyUnicode_IS_ASCII(name)) return {static_cast<const char*>(PyUnicode_DATA(name)), length};
  std::string path;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(name); ++i) {
    const Py_UCS4 letter = PyUnicode_READ_CHAR(name, i);
    path += letter < 128 ? static_cast<char>(letter) : '?';
  }
  return path;
}

bool is_framework(std::string_view path) {
  return path.find("/torch/") != path.npos || path.find("/memstow/runtime/") != path.npos;
}

}  // namespace

std::string python_origin() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  // Finalisation frees the states of threads that are still running.
  if (!thread || _Py_IsFinalizing()) return {};
  for (_PyInterpreterFrame* frame = thread->cframe->current_frame; frame; frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) continue;
    const std::string path = path_of(frame->f_code);
    if (is_framework(path)) continue;
    const int offset = _PyInterpreterFrame_LASTI(frame) * static_cast<int>(sizeof(_Py_CODEUNIT));
    const int line = PyCode_Addr2Line(frame->f_code, offset);
    return path.substr(path.rfind('/') + 1) + ':' + std::to_string(line);
  }
  return {};
}

}  // namespace memstow
#else
std::string memstow::python_origin() { return {}; }
#endif
