// The subset of DLPack's C exchange interface, major version 1, that creates a view of a tensor. It
// is declared here so that the build does not require PyTorch. A test compares it with PyTorch's
// header.
#pragma once

#include <cstdint>

namespace fastlstm::dlpack {

constexpr std::uint32_t kMajorVersion = 1;
constexpr const char* kCapsuleName = "dlpack_exchange_api";

enum DeviceType : std::int32_t { kCpu = 1 };
enum TypeCode : std::uint8_t { kFloat = 2 };

struct Tensor {
  void* data;
  DeviceType device_type;
  std::int32_t device_id;
  std::int32_t ndim;
  TypeCode type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;  // in elements
  std::uint64_t byte_offset;
};

struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* unused[4];
  // `view` borrows the data, shape and strides. Returns 0, or -1 with a Python exception set.
  int (*view_tensor)(void* python_object, Tensor* view);
};

}  // namespace fastlstm::dlpack
