#include "jax/handlers.h"

#include <algorithm>
#include <map>
#include <string>

#include "runtime/config_encoding.h"
#include "runtime/process_runtime.h"

namespace fastlstm {
namespace {

enum OperandIndex { kX, kH, kC, kLengths, kMask, kReset, kSeed, kFirstParameter };
enum AttributeIndex { kConfigEncoding, kIsa, kOptions, kAttributeCount };

// `index` is appended to `name`, unless it is negative.
void require_equal(const char* name, Index actual, Index expected, Index index = -1) {
  if (actual == expected) return;
  throw std::invalid_argument(name + (index < 0 ? "" : " " + std::to_string(index)) + " is " +
                              std::to_string(actual) + ", expected " + std::to_string(expected));
}

const xla::Buffer& get_buffer(const xla::Buffers& buffers, Index index) {
  if (index >= buffers.size) {
    throw std::invalid_argument("the XLA call has " + std::to_string(buffers.size) +
                                " buffers, expected at least " + std::to_string(index + 1));
  }
  return *buffers.buffers[index];
}

bool is_absent(const xla::Buffer& buffer) { return buffer.rank == 1 && buffer.dims[0] == 0; }

// Returns the data of buffer `index`, which must have dtype `type` and `expected_count` elements.
template <class Element>
Element* get_buffer_data(const xla::Buffers& buffers, Index index, xla::DataType type,
                         Index expected_count) {
  const xla::Buffer& buffer = get_buffer(buffers, index);
  Index element_count = 1;
  for (Index axis = 0; axis < buffer.rank; ++axis) element_count *= buffer.dims[axis];
  require_equal("the dtype code of XLA buffer", buffer.dtype, type, index);
  require_equal("the element count of XLA buffer", element_count, expected_count, index);
  return static_cast<Element*>(buffer.data);
}

template <class Element>
Element* get_optional_buffer_data(const xla::Buffers& buffers, Index index, xla::DataType type,
                                  Index count) {
  return is_absent(get_buffer(buffers, index))
             ? nullptr
             : get_buffer_data<Element>(buffers, index, type, count);
}

template <class Element>
std::span<const Element> get_array_attribute(const xla::Attributes& attributes, Index index,
                                             xla::DataType type) {
  const auto& array = *static_cast<const xla::Array*>(attributes.attrs[index]);
  require_equal("the type code of XLA attribute", attributes.types[index], xla::kArray, index);
  require_equal("the dtype code of XLA attribute", array.dtype, type, index);
  return {static_cast<const Element*>(array.data), array.size};
}

// Constructing a layer takes as long as a small call, so each thread caches its layers.
template <class T>
Layer<T> get_cached_layer(const xla::Attributes& attributes) {
  constexpr std::size_t kMaxCachedLayers = 256;
  thread_local std::map<std::pair<std::vector<double>, std::string>, Layer<T>> layers;
  require_equal("the XLA attribute count", attributes.size, kAttributeCount);
  require_equal("the type code of XLA attribute", attributes.types[kIsa], xla::kString, kIsa);
  const auto encoding = get_array_attribute<double>(attributes, kConfigEncoding, xla::kF64);
  const auto& isa = *static_cast<const xla::String*>(attributes.attrs[kIsa]);
  const std::pair key{std::vector(encoding.begin(), encoding.end()), std::string(isa.ptr, isa.len)};
  if (const auto entry = layers.find(key); entry != layers.end()) return entry->second;
  if (layers.size() == kMaxCachedLayers) layers.clear();
  return layers.try_emplace(key, decode_config(encoding), key.second).first->second;
}

template <class T>
class XlaCall {
 public:
  explicit XlaCall(const xla::CallFrame& call_frame)
      : arguments_(call_frame.args),
        results_(call_frame.rets),
        layer_(get_cached_layer<T>(call_frame.attrs)) {
    const auto options = get_array_attribute<std::uint8_t>(call_frame.attrs, kOptions, xla::kU8);
    const xla::Buffer& x = get_buffer(arguments_, kX);
    require_equal("the rank of x", x.rank, 3);
    require_equal("the size of options", Index(options.size()), 2);
    batch_first_ = options[0];
    call_ = {.batch = {.steps = x.dims[batch_first_], .rows = x.dims[!batch_first_]},
             .last_only = bool(options[1]),
             .tape_keeps_x = false};
    read_step_selection();
    if (const auto* seed =
            get_optional_buffer_data<std::uint32_t>(arguments_, kSeed, xla::kU32, 2)) {
      call_.training = true;
      call_.seed = std::uint64_t(seed[0]) << 32 | seed[1];
    }
  }

  void forward(Context& context) {
    attach_tape(results_, kC + 1);
    fastlstm::forward(context, borrow_weights(), call_, get_input<const T>(arguments_),
                      get_output<T>(results_, kX), copy_state_to_results());
  }

  void backward(Context& context) {
    const auto& shapes = layer_.parameters();
    const Index tape_index = kFirstParameter + Index(shapes.size());
    attach_tape(arguments_, tape_index);
    Gradients<T> gradients{.y = get_output<const T>(arguments_, tape_index + 1),
                           .state = copy_state_to_results(),
                           .x = get_input<T>(results_)};
    for (Index index = kC + 1; const ParameterShape& shape : shapes)
      gradients.parameters.push_back(
          get_buffer_data<T>(results_, index++, kDataType, shape.size()));
    fastlstm::backward(context, borrow_weights(), call_, gradients, get_input<const T>(arguments_));
  }

 private:
  static constexpr xla::DataType kDataType = sizeof(T) == 4 ? xla::kF32 : xla::kF64;

  template <class Element>
  Sequence<Element> get_sequence(const xla::Buffers& buffers, Index index, xla::DataType type,
                                 Index width) const {
    const Index step_count = call_.batch.steps, batch_size = call_.batch.rows;
    Element* const data =
        get_optional_buffer_data<Element>(buffers, index, type, step_count * batch_size * width);
    return {data, batch_first_ ? width : batch_size * width,
            batch_first_ ? step_count * width : width};
  }

  template <class Element>
  Sequence<Element> get_input(const xla::Buffers& buffers) const {
    return get_sequence<Element>(buffers, kX, kDataType, layer_.config().input_size);
  }

  template <class Element>
  Sequence<Element> get_output(const xla::Buffers& buffers, Index index) const {
    const Index width = layer_.output_size();
    if (!call_.last_only) return get_sequence<Element>(buffers, index, kDataType, width);
    return {get_optional_buffer_data<Element>(buffers, index, kDataType, call_.batch.rows * width),
            0, width};
  }

  void read_step_selection() {
    Batch& batch = call_.batch;
    batch.mask = get_sequence<const std::uint8_t>(arguments_, kMask, xla::kPred, 1);
    batch.reset = get_sequence<const std::uint8_t>(arguments_, kReset, xla::kPred, 1);
    const auto* lengths =
        get_optional_buffer_data<std::int32_t>(arguments_, kLengths, xla::kS32, batch.rows);
    if (!lengths) return;
    lengths_.assign(lengths, lengths + batch.rows);
    for (const std::int64_t length : lengths_) {
      if (0 <= length && length <= batch.steps) continue;
      throw std::invalid_argument("lengths must be integers from 0 to " +
                                  std::to_string(batch.steps) +
                                  " (the timesteps of x), but contains " + std::to_string(length));
    }
    batch.lengths = lengths_.data();
  }

  // The tape is sized for full-length sequences, because its shape must not depend on `lengths`.
  // Its dtype is uint8, so that JAX's NaN check ignores the uninitialized parts.
  void attach_tape(const xla::Buffers& buffers, Index index) {
    const Index element_count =
        layer_.tape_size(call_.training, /*keeps_x=*/false)
            .elements(call_.batch.steps * call_.batch.rows, call_.batch.rows);
    call_.tape =
        get_optional_buffer_data<T>(buffers, index, xla::kU8, element_count * Index(sizeof(T)));
  }

  Weights<T> borrow_weights() const {
    std::vector<Parameter<T>> parameters;
    for (Index index = kFirstParameter; const ParameterShape& shape : layer_.parameters())
      parameters.push_back({get_buffer_data<T>(arguments_, index++, kDataType, shape.size())});
    return {layer_, std::move(parameters)};
  }

  // The engine updates the state in place, so copy it from the arguments to the results.
  State<T> copy_state_to_results() const {
    const auto copy_component = [&](OperandIndex index, Index width) {
      const Index count = layer_.sublayers() * call_.batch.rows * width;
      T* const copy = get_buffer_data<T>(results_, index, kDataType, count);
      std::copy_n(get_buffer_data<T>(arguments_, index, kDataType, count), count, copy);
      return width ? copy : nullptr;
    };
    return {copy_component(kH, layer_.h_size()), copy_component(kC, layer_.c_size())};
  }

  const xla::Buffers& arguments_;
  const xla::Buffers& results_;
  Layer<T> layer_;
  bool batch_first_;
  std::vector<std::int64_t> lengths_;
  Call<T> call_;
};

xla::Error* create_xla_error(const xla::CallFrame& call_frame, xla::ErrorCode code,
                             const std::string& cause) {
  const std::string message = "fastlstm: " + cause;
  xla::ErrorArguments arguments{sizeof arguments, nullptr, message.c_str(), code};
  return call_frame.api->create_error(&arguments);
}

xla::Error* handle_call(const xla::CallFrame& call_frame, auto run_pass) {
  if (call_frame.extension_start && call_frame.extension_start->type == xla::kMetadataExtension) {
    xla::Metadata& metadata =
        *reinterpret_cast<xla::MetadataExtension*>(call_frame.extension_start)->metadata;
    metadata.api_version = {sizeof(xla::Version), nullptr, xla::kApiMajor, xla::kApiMinor};
    metadata.traits = 0;
    metadata.state_type_id = {0};
    return nullptr;
  }
  try {
    const xla::Buffer& x = get_buffer(call_frame.args, kX);
    // No interrupt check: Python handles signals after XLA returns.
    ScopedContext context(/*interrupt_callback=*/nullptr);
    if (x.dtype == xla::kF64) {
      run_pass(XlaCall<double>(call_frame), context.get());
    } else {
      run_pass(XlaCall<float>(call_frame), context.get());
    }
    return nullptr;
  } catch (const std::bad_alloc&) {
    return create_xla_error(call_frame, xla::kResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    return create_xla_error(call_frame, xla::kInvalidArgument, error.what());
  }
}

}  // namespace

xla::Error* xla_forward(xla::CallFrame* call_frame) {
  return handle_call(*call_frame, [](auto call, Context& context) { call.forward(context); });
}

xla::Error* xla_backward(xla::CallFrame* call_frame) {
  return handle_call(*call_frame, [](auto call, Context& context) { call.backward(context); });
}

}  // namespace fastlstm
