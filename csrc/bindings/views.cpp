// Hands a block's bytes to other libraries, through DLPack and the buffer protocol.

#include "bindings/views.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/dlpack.h"
#include "manager/device_allocator.h"

namespace nb = nanobind;

namespace memstow {
namespace {

using Shape = std::vector<std::int64_t>;
using DlpackDevice = std::pair<std::int32_t, std::int32_t>;

[[noreturn]] void refuse(const char* message) {
  set_error("BlockError", message);
  throw nb::python_error();
}

void require_live(const Claim& claim) {
  if (claim.is_freed) refuse("the block has been freed, or its workspace has been left");
}

void free_claim(Claim& claim, bool directly) {
  if (claim.is_freed) refuse("the block has been freed already");
  if (directly) DeviceAllocator::bypass_cache(claim.memory);
  claim.is_freed = true;
  claim.memory.reset();
}

// Everything that a consumer of an exported tensor points into. It holds no Python object, since
// any thread may destroy it.
struct Export {
  Memory memory;
  void* data;
  Shape shape, strides;
  std::string format;
  std::size_t bytes, item_bytes;
};

// A dense, row-major tensor in a claim.
struct View {
  View(nb::handle of, std::size_t at, Shape sizes, std::uint8_t code, std::uint8_t bits,
       std::string letters)
      : owner(nb::borrow(of)),
        claim(nb::cast<Claim&>(of)),
        offset(at),
        shape(std::move(sizes)),
        type_code(code),
        type_bits(bits),
        format(std::move(letters)),
        bytes(bits / 8) {
    require_live(claim);
    // Python has already checked this, with a better message. The second check keeps a bug there
    // from corrupting memory.
    bool is_wrong = offset > claim.bytes;
    for (const std::int64_t size : shape) {
      is_wrong |= size < 0 || __builtin_mul_overflow(bytes, size, &bytes);
    }
    if (is_wrong || bytes > claim.bytes - offset) refuse("the view does not fit in its block");
  }

  std::uintptr_t address() const {
    require_live(claim);
    return reinterpret_cast<std::uintptr_t>(claim.memory.get()) + offset;
  }

  Export make_export(std::int64_t unit) const {
    void* const data = reinterpret_cast<void*>(address());
    Shape strides(shape.size());
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      strides[axis] = unit;
      if (__builtin_mul_overflow(unit, std::max<std::int64_t>(shape[axis], 1), &unit)) unit = 0;
    }
    return {claim.memory, data, shape, std::move(strides), format, bytes, type_bits / 8u};
  }

  nb::object owner;
  Claim& claim;
  std::size_t offset;
  Shape shape;
  std::uint8_t type_code, type_bits;
  std::string format;  // empty for a type that the buffer protocol lacks
  std::size_t bytes;
  Memory pinned;
};

template <typename Managed>
nb::object to_dlpack(const View& view, DlpackDevice device, std::uint64_t flags) {
  struct Parcel {
    Managed managed{};
    Export held;
  };
  auto parcel = std::make_unique<Parcel>(Managed{}, view.make_export(1));
  const Export& held = parcel->held;
  Managed& managed = parcel->managed;
  managed.tensor = {view.bytes > 0 ? held.data : nullptr,
                    device.first,
                    device.second,
                    static_cast<std::int32_t>(held.shape.size()),
                    view.type_code,
                    view.type_bits,
                    1,
                    held.shape.data(),
                    held.strides.data(),
                    0};
  if constexpr (requires { managed.flags; }) managed.flags = flags;
  managed.context = parcel.get();
  managed.deleter = [](Managed* self) { delete static_cast<Parcel*>(self->context); };
  // A consumer renames the capsule, and from then on calls the deleter itself.
  PyObject* const capsule = PyCapsule_New(&managed, Managed::kName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Managed::kName)) return;
    auto* const unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  });
  if (!capsule) throw nb::python_error();
  static_cast<void>(parcel.release());
  return nb::steal(capsule);
}

void fill_buffer(nb::handle owner, Py_buffer& buffer, int flags) {
  static_assert(std::is_same_v<Py_ssize_t, std::int64_t>);
  alignas(kMinAlignment) static char nothing[kMinAlignment];
  Export& held = *nb::inst_ptr<Export>(owner);
  const auto wants = [&](int flag) { return (flags & flag) == flag; };
  if (wants(PyBUF_FORMAT) && held.format.empty()) {
    refuse("the buffer protocol has no such type; use DLPack, or view it as another type");
  }
  if (wants(PyBUF_F_CONTIGUOUS) && held.bytes > 0 &&
      std::ranges::count_if(held.shape, [](std::int64_t size) { return size > 1; }) > 1) {
    refuse("the tensor is row-major");
  }
  buffer = {};
  buffer.buf = held.bytes > 0 ? held.data : nothing;
  buffer.obj = owner.inc_ref().ptr();
  buffer.len = static_cast<Py_ssize_t>(held.bytes);
  buffer.itemsize = static_cast<Py_ssize_t>(held.item_bytes);
  buffer.ndim = wants(PyBUF_ND) ? static_cast<int>(held.shape.size()) : 1;
  if (wants(PyBUF_FORMAT)) buffer.format = held.format.data();
  if (wants(PyBUF_ND)) buffer.shape = held.shape.data();
  if (wants(PyBUF_STRIDES)) buffer.strides = held.strides.data();
}

// The object that owns an exported buffer. It is an Export and not the view, since torch.frombuffer
// releases the buffer at once and keeps only its owner.
nb::object owner_for(nb::handle self, int flags) {
  if (!nb::inst_ready(self)) refuse("the view was never initialised");
  if (nb::isinstance<Export>(self)) return nb::borrow(self);
  View& view = *nb::inst_ptr<View>(self);
  Export held = view.make_export(view.type_bits / 8);
  if (!view.claim.allocator->device().is_host()) {
    refuse("it has no data in main memory; a GPU's is exported through DLPack");
  }
  // np.ndarray(buffer=...) passes exactly these flags. It releases the buffer and keeps only the
  // view, so the view must hold the memory.
  if (flags == (PyBUF_ANY_CONTIGUOUS | PyBUF_WRITABLE)) view.pinned = held.memory;
  return nb::cast(std::move(held));
}

int get_buffer(PyObject* self, Py_buffer* buffer, int flags) noexcept {
  buffer->obj = nullptr;
  try {
    fill_buffer(owner_for(self, flags), *buffer, flags);
    return 0;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception&) {
    PyErr_NoMemory();
  }
  return -1;
}

// np.frombuffer holds on to a buffer only if its type has this slot.
void release_buffer(PyObject*, Py_buffer*) noexcept {}

PyType_Slot buffer_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                              {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
                              {0, nullptr}};

}  // namespace

void bind_views(nb::module_& module) {
  nb::class_<Claim>(module, "Claim")
      .def_ro("is_freed", &Claim::is_freed)
      .def_ro("stream", &Claim::stream)
      .def("free", free_claim)
      .def("share", [](const Claim& claim, Stream stream, bool is_consumer) {
        require_live(claim);
        claim.allocator->record_stream(claim.memory.get(), stream, is_consumer);
      });
  nb::class_<Export>(module, "Export", nb::type_slots(buffer_slots));
  nb::class_<View>(module, "View", nb::type_slots(buffer_slots))
      .def(nb::init<nb::handle, std::size_t, Shape, std::uint8_t, std::uint8_t, std::string>())
      .def_ro("_claim", &View::owner)
      .def_ro("_offset", &View::offset)
      .def_ro("_nbytes", &View::bytes)
      .def("_address", &View::address)
      .def("_pin", [](View& view) { view.pinned = view.claim.memory; })
      .def("_to_dlpack",
           [](const View& view, DlpackDevice device, bool is_versioned, bool is_copy) {
             return is_versioned
                        ? to_dlpack<dlpack::Versioned>(view, device, is_copy ? dlpack::kIsCopy : 0)
                        : to_dlpack<dlpack::Managed>(view, device, 0);
           });
}

}  // namespace memstow
