// Finds the Python line that is allocating, without the GIL. That is safe because a thread's own
// frames and code objects cannot change while it is inside a call. It needs CPython's internal
// header.

#include "bindings/python_origin.h"

#include <nanobind/nanobind.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <string_view>
#include <thread>

#define Py_BUILD_CORE
#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE

namespace memstow {
namespace {

std::atomic<bool> is_closed = false;
std::atomic<int> readers = 0;

struct Reading {
  Reading() { ++readers; }
  ~Reading() { --readers; }
};

#if PY_VERSION_HEX < 0x030D0000
_PyInterpreterFrame* top_frame(const PyThreadState& thread) { return thread.cframe->current_frame; }
PyCodeObject* code_of(_PyInterpreterFrame* frame) { return frame->f_code; }
#else
_PyInterpreterFrame* top_frame(const PyThreadState& thread) { return thread.current_frame; }
PyCodeObject* code_of(_PyInterpreterFrame* frame) { return _PyFrame_GetCode(frame); }
#endif

// The file name of a code object. Characters that are not ASCII become "?", since encoding them
// would need the GIL.
std::string_view path_of(const PyCodeObject* code, std::string& spare) {
  PyObject* const name = code->co_filename;
  const Py_ssize_t length = PyUnicode_GET_LENGTH(name);
  if (PyUnicode_IS_ASCII(name)) {
    return {static_cast<const char*>(PyUnicode_DATA(name)), static_cast<std::size_t>(length)};
  }
  spare.clear();
  for (Py_ssize_t i = 0; i < length; ++i) {
    const Py_UCS4 letter = PyUnicode_READ_CHAR(name, i);
    spare += letter < 128 ? static_cast<char>(letter) : '?';
  }
  return spare;
}

bool contains_any(std::string_view path, std::initializer_list<const char*> parts) {
  return std::ranges::any_of(parts, [&](const char* part) { return path.find(part) != path.npos; });
}

// The patterns name the folder of installed packages, since a user's own may be called "torch" too.
// Code that PyTorch has generated counts as its own.
bool is_framework(std::string_view path) {
  return contains_any(path, {"-packages/torch/", "-packages/numpy/", "/memstow/runtime/",
                             "/memstow/torch/", "<eval_with_key>", "/torchinductor_"});
}

bool is_library(std::string_view path) {
  return contains_any(path, {"-packages/", "/lib/python3.", "<frozen "});
}

// The innermost line of the user's own, or failing that, the innermost outside the frameworks.
std::string innermost_line(const PyThreadState& thread) {
  std::string spare;
  _PyInterpreterFrame* found = nullptr;
  for (_PyInterpreterFrame* frame = top_frame(thread); frame; frame = frame->previous) {
    if (_PyFrame_IsIncomplete(frame)) continue;
    const std::string_view path = path_of(code_of(frame), spare);
    const bool is_own = !is_library(path);
    if ((found && !is_own) || is_framework(path)) continue;
    found = frame;
    if (is_own) break;
  }
  if (!found) return {};
  const std::string_view path = path_of(code_of(found), spare);
  const int offset = _PyInterpreterFrame_LASTI(found) * static_cast<int>(sizeof(_Py_CODEUNIT));
  const int line = PyCode_Addr2Line(code_of(found), offset);
  return std::string(path.substr(path.rfind('/') + 1)) + ':' + std::to_string(line);
}

std::string python_origin() {
  const Reading reading;
  const PyThreadState* thread = is_closed ? nullptr : PyGILState_GetThisThreadState();
  return thread ? innermost_line(*thread) : std::string();
}

// Stops all reading of frames at exit, because finalising Python frees the frames of threads that
// are still running.
void close_python_origins() {
  is_closed = true;
  // The wait is bounded, because a forked child may count a reader whose thread it lacks.
  for (int waits = 0; readers > 0 && waits < 200; ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

step::OriginReader origin_reader() {
  static bool is_registered = false;
  if (!std::exchange(is_registered, true)) {
    const nanobind::object close = nanobind::cpp_function(close_python_origins);
    nanobind::module_::import_("atexit").attr("register")(close);
  }
  return python_origin;
}

}  // namespace memstow
