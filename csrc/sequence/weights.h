// The parameters of a layer, packed for the GEMM kernels.
#pragma once

#include <optional>

#include "runtime/context.h"
#include "sequence/layer.h"

namespace fastlstm {

// The weights of one MatmulOp.
template <class T>
struct WeightMatrix {
  const GemmKernels<T>* gemm;
  PackedMatrix<T> packed;
  UnpackedMatrix<T> unpacked;  // used if packed.data is null

  void matmul(const KernelTable<T>& kernels, GemmParams<T>&& params) const {
    params.rhs = packed;
    if (packed.data) return gemm->matmul(params);
    kernels.matmul_unpacked(params, unpacked);
  }
};

template <class T>
struct SublayerWeights {
  const WeightMatrix<T>* matrices = nullptr;  // indexed like Program::matmuls
  T* vector_parameters = nullptr;             // in the gate scratch layout
};

template <class T>
struct PackedWeights {
  const SublayerWeights<T>* sublayers;
  // The total size of the matrices of all sublayers, in elements of T.
  Index input_elements;
  Index recurrent_elements;
  Index values_per_element = 1;  // the max over all matrices; above 1 if any is quantized
};

template <class T>
struct Weights<T>::Impl {
  Layer<T> layer;
  std::vector<Parameter<T>> parameters = {};  // borrowed; empty if packed
  Pass pass = Pass::kForward;                 // the pass that `packed` is laid out for
  PackedWeights<T> packed = {};
  std::optional<Arena> memory = {};
};

// Returns a sublayer's vector parameters in the gate scratch layout, without packing any matrix.
template <class T>
T* get_vector_parameters(const Weights<T>& weights, Index sublayer, Arena& scratch);

// Returns the prepacked weights, or packs borrowed weights into the context's scratch memory.
template <class T>
PackedWeights<T> get_packed_weights(Context::Impl& context, const Weights<T>& weights, Pass pass,
                                    const Batch& batch);

}  // namespace fastlstm
