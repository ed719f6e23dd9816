// How a layer call reads its arguments and allocates its results: as NumPy arrays or as tensors.
#pragma once

#include "platform/pages.h"
#include "python/arrays.h"

namespace fastlstm {

// How the axes of the caller's tensors map to those of the layer's configuration.
enum class SequenceLayout {
  kPadded,  // the same axes
  // The first two axes of a sequence are swapped, and results are time-major in memory.
  kBatchFirst,
  kOneStep,       // sequences have no time axis, states have no layer axis, and y is not returned
  kConcatenated,  // sequences are packed, with shape (sum of lengths, features)
};

enum class ArrayKind { kSequence, kState, kParameter };

class ArrayFormat {
 public:
  // NumPy arrays
  ArrayFormat() = default;
  // Tensors whose type implements DLPack's C exchange interface. allocate(shape, strides) must
  // return an uninitialized tensor with the layer's dtype.
  ArrayFormat(SequenceLayout layout, const py::type& tensor_type, py::function allocate)
      : layout_(layout), tensor_type_(tensor_type), allocate_(std::move(allocate)) {
    const py::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
    exchange_api_ = static_cast<dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
    if (!exchange_api_) throw py::error_already_set();
    if (exchange_api_->major_version != dlpack::kMajorVersion || !exchange_api_->view_tensor) {
      throw py::type_error("tensor_type has DLPack exchange API version " +
                           std::to_string(exchange_api_->major_version) +
                           ", expected version 1 with dltensor_from_py_object_no_sync");
    }
  }

  SequenceLayout layout() const { return layout_; }

  // Returns a view of `object` with the axes of the layer's configuration.
  template <class T>
  ArrayView<T> make_view(py::handle object, ArrayKind kind) const {
    if (!is_tensor(object)) return ArrayView<T>(object);
    dlpack::Tensor tensor;
    if (exchange_api_->view_tensor(object.ptr(), &tensor) != 0) throw py::error_already_set();
    ArrayView<T> view(tensor);
    if (omits_first_axis(kind)) view.insert_first_axis();
    if (swaps_first_axes(kind, view.ndim())) view.swap_first_axes();
    return view;
  }

  // Allocates an uninitialized array for which make_view is contiguous and has `shape`.
  template <class T>
  py::object allocate(Shape shape, ArrayKind kind) const {
    if (!exchange_api_) return allocate_array<T>(shape);
    Index strides[Shape::kMaxDims];
    Index element_count = 1;
    for (int axis = shape.ndim - 1; axis >= 0; --axis) {
      strides[axis] = element_count;
      element_count = multiply_sizes({element_count, max_index(shape.sizes[axis], 1)});
    }
    if (swaps_first_axes(kind, shape.ndim)) {
      std::swap(shape.sizes[0], shape.sizes[1]);
      std::swap(strides[0], strides[1]);
    }
    const auto make_tuple = [&, first_axis = int(omits_first_axis(kind))](const Index* values) {
      py::tuple tuple(shape.ndim - first_axis);
      for (int axis = first_axis; axis < shape.ndim; ++axis)
        tuple[axis - first_axis] = values[axis];
      return tuple;
    };
    const py::object tensor = allocate_(make_tuple(shape.sizes), make_tuple(strides));
    if (const Index bytes = element_count * Index(sizeof(T)); bytes >= kMinBytesForHugePages) {
      if (T* const data = make_view<T>(tensor, kind).data()) advise_huge_pages(data, bytes);
    }
    return tensor;
  }

 private:
  static constexpr Index kMinBytesForHugePages = 4 << 20;  // NumPy's threshold

  bool is_tensor(py::handle object) const {
    return exchange_api_ &&
           PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()));
  }
  bool omits_first_axis(ArrayKind kind) const {
    return layout_ == SequenceLayout::kOneStep && kind != ArrayKind::kParameter;
  }
  bool swaps_first_axes(ArrayKind kind, int axis_count) const {
    return layout_ == SequenceLayout::kBatchFirst && kind == ArrayKind::kSequence &&
           axis_count == 3;
  }

  SequenceLayout layout_ = SequenceLayout::kPadded;
  py::object tensor_type_;
  py::object allocate_;
  const dlpack::ExchangeApi* exchange_api_ = nullptr;
};

}  // namespace fastlstm
