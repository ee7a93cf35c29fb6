#pragma once

#include <cstdint>

// The layout of DLPack's structures, version 1.
namespace memstow::dlpack {

inline constexpr std::uint64_t kIsCopy = 2;

struct Tensor {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t ndim;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // in elements
  std::uint64_t byte_offset;
};

struct Managed {
  static constexpr const char* kName = "dltensor";

  Tensor tensor;
  void* context;
  void (*deleter)(Managed*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";

  std::uint32_t major = 1, minor = 1;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Tensor tensor;
};

}  // namespace memstow::dlpack
