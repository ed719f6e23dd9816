// Views of NumPy arrays and DLPack tensors. A view is invalid if the engine cannot use the array
// without conversion; the Python caller then converts it or raises an error.
#pragma once

#include <pybind11/numpy.h>

#include <algorithm>
#include <memory>

#include "python/dlpack.h"
#include "python/engine_call.h"

namespace fastlstm {

namespace py = pybind11;

// Raises ValueError for `argument` unless `condition` holds. Python has already validated the
// argument.
inline void require_compatible(bool condition, const char* argument) {
  if (condition) return;
  throw py::value_error(std::string(argument) +
                        " lacks the shape, dtype, strides or alignment that the layer requires.");
}

struct Shape {
  static constexpr int kMaxDims = 3;

  Index sizes[kMaxDims] = {};
  int ndim = 0;

  Shape append(Index size) const {
    Shape result = *this;
    result.sizes[result.ndim++] = size;
    return result;
  }
};

// The time and batch axes of a call's arrays.
struct BatchAxes {
  Index step_count;
  Index batch_size;
  bool is_batched = true;
  bool batch_first = false;
  Index packed_token_count = -1;  // the size of the token axis of packed sequences, or -1

  bool is_packed() const { return packed_token_count >= 0; }
  Shape append_batch_axis(Shape prefix = {}) const {
    return is_batched ? prefix.append(batch_size) : prefix;
  }
  Shape get_leading_shape() const {
    if (is_packed()) return Shape{}.append(packed_token_count);
    return batch_first ? append_batch_axis().append(step_count)
                       : append_batch_axis(Shape{}.append(step_count));
  }
  int time_axis() const { return is_batched && batch_first; }
};

// Set at import and never released. A function-local static whose initializer calls Python could
// deadlock with another thread that waits for the initialization.
template <class T>
inline py::handle cached_dtype;
inline py::handle ndarray_type;

template <class... Elements>
void import_numpy() {
  ndarray_type = py::object(py::module_::import("numpy").attr("ndarray")).release();
  ((cached_dtype<Elements> = py::dtype::of<Elements>().release()), ...);
}

// A borrowed array of T. ndim() is -1 if the object is not an aligned array of T with at most 3
// axes.
template <class T>
class ArrayView {
 public:
  explicit ArrayView(py::handle object) {
    if (!py::type::handle_of(object).is(ndarray_type)) return;
    const auto array = py::reinterpret_borrow<py::array>(object);
    const py::dtype dtype = array.dtype();
    if (!dtype.is(cached_dtype<T>) && !dtype.equal(cached_dtype<T>)) return;
    is_writable_ = array.writeable();
    assign(const_cast<void*>(array.data()), array.ndim(), array.shape(), array.strides(), 1);
  }

  explicit ArrayView(const dlpack::Tensor& tensor) {
    static_assert(std::is_floating_point_v<T>);
    const bool has_element_type =
        tensor.type_code == dlpack::kFloat && tensor.bits == 8 * sizeof(T) && tensor.lanes == 1;
    if (tensor.device_type != dlpack::kCpu || !has_element_type) return;
    assign(static_cast<char*>(tensor.data) + tensor.byte_offset, tensor.ndim, tensor.shape,
           tensor.strides, sizeof(T));
  }

  // The new axis has size 1.
  void insert_first_axis() {
    if (ndim_ < 0 || ndim_ == Shape::kMaxDims) return void(ndim_ = -1);
    std::shift_right(sizes_, sizes_ + Shape::kMaxDims, 1);
    std::shift_right(strides_, strides_ + Shape::kMaxDims, 1);
    sizes_[0] = 1;
    strides_[0] = 0;
    ++ndim_;
  }
  void swap_first_axes() {
    std::swap(sizes_[0], sizes_[1]);
    std::swap(strides_[0], strides_[1]);
  }

  int ndim() const { return ndim_; }
  Index size(int axis) const { return sizes_[axis]; }
  Index stride(int axis) const { return strides_[axis] / Index(sizeof(T)); }
  T* data() const { return data_; }
  bool is_writable() const { return is_writable_; }

  bool has_shape(const Shape& shape) const {
    return ndim_ == shape.ndim && std::equal(shape.sizes, shape.sizes + shape.ndim, sizes_);
  }
  bool is_contiguous(const Shape& shape) const { return has_shape(shape) && is_c_contiguous(); }
  bool has_contiguous_features(const Shape& shape) const {
    return has_shape(shape) && (stride(ndim_ - 1) == 1 || size(ndim_ - 1) == 1 || is_empty());
  }

  bool overlaps(const ArrayView& other) const {
    const Range own_range = get_address_range();
    const Range other_range = other.get_address_range();
    return max_index(own_range.begin, other_range.begin) <
           min_index(own_range.end, other_range.end);
  }

  template <class Element = T>
  Sequence<Element> to_sequence(const BatchAxes& batch_axes) const {
    auto* const elements = reinterpret_cast<Element*>(data_);
    if (batch_axes.is_packed()) return {elements, stride(0), 0};
    return {elements, stride(batch_axes.time_axis()),
            batch_axes.is_batched ? stride(1 - batch_axes.time_axis()) : 0};
  }
  template <class Element = T>
  Sequence<Element> to_single_step(const BatchAxes& batch_axes) const {
    return {data_, 0, batch_axes.is_batched ? stride(0) : 0};
  }

 private:
  template <class Integer>
  void assign(void* data, Index axis_count, const Integer* sizes, const Integer* strides,
              Index stride_unit) {
    if (axis_count > Shape::kMaxDims) return;
    data_ = static_cast<T*>(data);
    ndim_ = int(axis_count);
    for (int axis = 0; axis < ndim_; ++axis) {
      sizes_[axis] = sizes[axis];
      strides_[axis] = strides[axis] * stride_unit;
    }
    if (!is_empty() && !is_aligned()) ndim_ = -1;
  }

  bool is_empty() const { return std::find(sizes_, sizes_ + ndim_, 0) != sizes_ + ndim_; }

  // Matches NumPy's `aligned` flag, which the Python caller tests before it copies an array.
  bool is_aligned() const {
    auto bits = reinterpret_cast<Index>(data_);
    for (int axis = 0; axis < ndim_; ++axis) {
      if (size(axis) > 1) bits |= strides_[axis];
    }
    return bits % Index(sizeof(T)) == 0;
  }

  bool is_c_contiguous() const {
    Index contiguous_stride = sizeof(T);
    for (int axis = ndim_ - 1; axis >= 0; --axis) {
      if (size(axis) > 1 && strides_[axis] != contiguous_stride) return is_empty();
      contiguous_stride *= size(axis);
    }
    return true;
  }

  // Returns the half-open range of byte addresses that the array spans.
  Range get_address_range() const {
    const auto start = reinterpret_cast<Index>(data_);
    Range bytes{start, start + Index(sizeof(T))};
    for (int axis = 0; axis < ndim_; ++axis) {
      if (size(axis) == 0) return {0, 0};
      const Index axis_bytes = (size(axis) - 1) * strides_[axis];
      (axis_bytes < 0 ? bytes.begin : bytes.end) += axis_bytes;
    }
    return bytes;
  }

  T* data_ = nullptr;
  Index sizes_[Shape::kMaxDims] = {};
  Index strides_[Shape::kMaxDims] = {};  // in bytes
  int ndim_ = -1;
  bool is_writable_ = false;
};

template <class T>
T* get_contiguous_data(py::handle array, const Shape& shape, const char* name,
                       bool is_written = false) {
  const ArrayView<T> view(array);
  require_compatible(view.is_contiguous(shape) && (!is_written || view.is_writable()), name);
  return view.data();
}

struct PooledMemory {
  explicit PooledMemory(Index requested_bytes)
      : bytes(requested_bytes), memory(get_process_runtime().memory_pool.allocate(bytes)) {}
  PooledMemory(const PooledMemory&) = delete;
  ~PooledMemory() { get_process_runtime().memory_pool.release(memory, bytes); }

  Index bytes;
  char* memory;
};

// Allocates an uninitialized, contiguous array. From min_pooled_bytes up it uses the memory pool,
// because malloc would map new pages in every call.
template <class T>
py::object allocate_array(const Shape& shape, Index min_pooled_bytes = 64 << 10) {
  Index bytes = sizeof(T);
  for (int axis = 0; axis < shape.ndim; ++axis) bytes = multiply_sizes({bytes, shape.sizes[axis]});
  const auto dtype = py::reinterpret_borrow<py::dtype>(cached_dtype<T>);
  py::array::ShapeContainer sizes(shape.sizes, shape.sizes + shape.ndim);
  if (bytes < min_pooled_bytes) return py::array(dtype, std::move(sizes));
  auto pooled = std::make_unique<PooledMemory>(bytes);
  const py::capsule owner(pooled.get(),
                          [](void* pointer) { delete static_cast<PooledMemory*>(pointer); });
  return py::array(dtype, std::move(sizes), {}, pooled.release()->memory, owner);
}

// Returns the data of an array from allocate_array.
template <class T>
T* get_array_data(py::handle array) {
  return static_cast<T*>(const_cast<void*>(py::reinterpret_borrow<py::array>(array).data()));
}

}  // namespace fastlstm
