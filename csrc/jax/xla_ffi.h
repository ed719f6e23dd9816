// The subset of XLA's foreign function interface that the handlers use. It is a stable C interface,
// and is declared here so that the build does not require jaxlib. A test compares it with jaxlib's
// header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastlstm::xla {

// The API version of these declarations. XLA supports each version for at least 12 months.
constexpr int kApiMajor = 0;
constexpr int kApiMinor = 6;

enum ExtensionType : int { kMetadataExtension = 1 };
enum DataType : int { kPred = 1, kS32 = 4, kU8 = 6, kU32 = 8, kF32 = 11, kF64 = 12 };
enum AttributeType : int { kArray = 1, kString = 4 };
enum ErrorCode : int { kInvalidArgument = 3, kResourceExhausted = 8 };

struct InternalExtension {
  std::size_t struct_size;
  ExtensionType type;
  InternalExtension* next;
};

struct Version {
  std::size_t struct_size;
  InternalExtension* extension_start;
  int major_version;
  int minor_version;
};

struct TypeId {
  std::int64_t type_id;
};

struct Metadata {
  std::size_t struct_size;
  Version api_version;
  std::uint32_t traits;
  TypeId state_type_id;  // 0 for a handler without state
};

struct MetadataExtension {
  InternalExtension extension_base;
  Metadata* metadata;
};

struct Error;

struct ErrorArguments {
  std::size_t struct_size;
  InternalExtension* extension_start;
  const char* message;
  ErrorCode errc;
};

// Only the first function pointer of XLA_FFI_Api is declared.
struct Api {
  std::size_t struct_size;
  InternalExtension* extension_start;
  Version api_version;
  const void* internal_api;
  Error* (*create_error)(ErrorArguments*);
};

struct Buffer {
  std::size_t struct_size;
  InternalExtension* extension_start;
  DataType dtype;
  void* data;
  std::int64_t rank;
  std::int64_t* dims;
};

// The arguments or the results of a call.
struct Buffers {
  std::size_t struct_size;
  InternalExtension* extension_start;
  std::int64_t size;
  int* types;
  Buffer** buffers;
};

struct String {
  const char* ptr;
  std::size_t len;
};

struct Array {
  DataType dtype;
  std::size_t size;
  void* data;
};

struct Attributes {
  std::size_t struct_size;
  InternalExtension* extension_start;
  std::int64_t size;
  AttributeType* types;
  String** names;  // sorted
  void** attrs;
};

struct CallFrame {
  std::size_t struct_size;
  InternalExtension* extension_start;
  const Api* api;
  void* ctx;
  int stage;
  Buffers args;
  Buffers rets;
  Attributes attrs;
};

}  // namespace fastlstm::xla
