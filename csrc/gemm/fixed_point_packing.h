// Quantizes and packs the rhs of an int16 or int8 GEMM, and both operands of an outer product.
#pragma once

#include "gemm/fixed_point.h"
#include "gemm/smoothing.h"

namespace fastlstm::FASTLSTM_ISA {

// The destination of one packed panel.
struct PanelView {
  Word* words;
  Index row_stride;
  Index vector_stride;
  float* scales;
  float* corrections;  // of rhs, KBlock::column_corrections; of lhs, the rows' offsets or biases

  Word* get_words(Index row, int vector) const {
    return words + row * row_stride + vector * vector_stride;
  }
};

// One panel of `count` rows of floats. Row k is multiplied by smoothing_scales[k].
template <bool IsFullPanel>
struct SmoothedPanelView {
  RowPointers<const float> rows;
  const float* smoothing_scales;
  Index count;
  Index n_size;

  FASTLSTM_INLINE FloatVec load_vector(Index k, int vector) const {
    const float* const source = rows.pointers[k] + rows.offset + vector * kLanes<float>;
    return (IsFullPanel ? load(source)
                        : load_up_to(source, max_index(0, n_size - vector * kLanes<float>))) *
           smoothing_scales[k];
  }

  // Calls body(vector, parts) for each vector of `word`. Parts past the last row are zero.
  template <int ValuesPerWord, class Body>
  FASTLSTM_INLINE void for_each_vector(Index word, Body body) const {
    const Index word_count = ceil_div(count, ValuesPerWord);
    const auto visit_vectors = [&](bool is_complete) __attribute__((always_inline)) {
      FloatVec parts[kPanelVectors][ValuesPerWord];
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        FASTLSTM_UNROLL
        for (int part_index = 0; part_index < ValuesPerWord; ++part_index) {
          const Index k = get_element_index(word, part_index, word_count);
          parts[v][part_index] = is_complete || k < count ? load_vector(k, v) : FloatVec{};
        }
      }
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) body(v, parts[v]);
    };
    if (get_element_index(word, ValuesPerWord - 1, word_count) < count) return visit_vectors(true);
    visit_vectors(false);
  }
};

enum class OperandKind { kLhs, kRhs };

// Math supplies, besides what FixedPoint requires:
// - choose_weight_scale(row), the scale of one column of rhs;
// - choose_column_scales<OperandKind>(source, scales), those of all columns of a SmoothedPanelView;
// - compute_corrections<OperandKind>(panel, word_count), which runs on a panel's integers.
template <class Math>
struct FixedPointPacking {
  using PackedLayout = typename Math::PackedLayout;
  using KBlock = typename Math::KBlock;
  static constexpr int kValuesPerWord = Math::kValuesPerWord;
  static constexpr Index kPanelColumns = kPanelWidth<float>;

  static PanelView get_panel(const KBlock& block, Index column) {
    return {block.get_panel_words(column), kPanelColumns, kLanes<Word>,
            block.column_scales + column, block.column_corrections + column};
  }

  // Writes the header, and calls pack_panel(block, k_begin, first_column) for the task's panels.
  template <class PackPanel>
  static void pack_panels(const UnpackedMatrix<float>& matrix, Index task_index, Index task_count,
                          float* packed, PackPanel pack_panel) {
    const PackedLayout layout(packed, matrix.k, matrix.n);
    if (task_index == 0) {
      // The RMS quantization error per element is scale / sqrt(12), and smoothed weights have an
      // RMS of 1.
      const auto element_count = float(min_index(PackedLayout::kBlockElements, matrix.k));
      layout.header() = {.max_lhs_scale = matrix.tolerance * __builtin_sqrtf(12 / element_count),
                         .is_smoothed = matrix.lhs_smoothing_scales != nullptr,
                         .is_prequantized = matrix.integers != nullptr};
      for (Index k = 0; k < matrix.k; ++k) {
        layout.lhs_smoothing_scales()[k] =
            matrix.lhs_smoothing_scales ? matrix.lhs_smoothing_scales[k] : 1;
      }
    }
    const Range panels =
        partition_range({0, layout.padded_n / kPanelColumns}, task_index, task_count);
    for (Index k_begin = 0; k_begin < matrix.k; k_begin += PackedLayout::kBlockElements) {
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        pack_panel(layout.get_block(k_begin), k_begin, panel * kPanelColumns);
      }
    }
  }

  // Packs weights that are already quantized. Runs once per layer, so it is not vectorized.
  static void pack_integers(const UnpackedMatrix<float>& matrix, const KBlock& block, Index k_begin,
                            Index first_column) {
    constexpr int kBits = 32 / kValuesPerWord;
    for (Index column = first_column; column < first_column + kPanelColumns; ++column) {
      const std::int16_t* const integers = matrix.integers[column];
      Word* const words = block.get_panel_words(first_column) + column - first_column;
      for (Index k = 0; k < block.word_count; ++k) {
        std::uint32_t word = 0;
        for (int part_index = 0; part_index < kValuesPerWord; ++part_index) {
          const Index element = get_element_index(k, part_index, block.word_count);
          const std::int16_t value =
              integers && element < block.element_count ? integers[k_begin + element] : 0;
          word |= (std::uint32_t(value) & ((1u << kBits) - 1)) << part_index * kBits;
        }
        words[get_packed_row<Math::kGroupWords>(k) * kPanelColumns] = Word(word);
      }
      block.column_scales[column] = integers ? *matrix.pointers[column] : 0;
    }
    Math::template compute_corrections<OperandKind::kRhs>(get_panel(block, first_column),
                                                          block.word_count);
  }

  template <OperandKind Kind, bool IsFullPanel>
  __attribute__((noinline)) static void pack_from_rows(const SmoothedPanelView<IsFullPanel> source,
                                                       const PanelView panel) {
    constexpr bool kIsLhs = Kind == OperandKind::kLhs;
    static constexpr Encoding kEncoding = kIsLhs ? Math::kSymmetricLhsEncoding : Encoding::kSigned;
    FloatVec scales[kPanelVectors];
    Math::template choose_column_scales<Kind>(source, scales);
    FloatVec inverse_scales[kPanelVectors];
    FASTLSTM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      store(panel.scales + v * kLanes<float>, scales[v]);
      inverse_scales[v] = 1 / scales[v];
    }
    const Index word_count = ceil_div(source.count, kValuesPerWord);
    for (Index word = 0; word < word_count; ++word) {
      const Index row = kIsLhs ? word : get_packed_row<Math::kGroupWords>(word);
      source.template for_each_vector<kValuesPerWord>(
          word, [&](int v, const FloatVec(&parts)[kValuesPerWord]) __attribute__((always_inline)) {
            store(panel.get_words(row, v),
                  quantize_words<kEncoding>(parts, inverse_scales[v], FloatVec{}));
          });
    }
    Math::template compute_corrections<Kind>(panel, word_count);
  }

  template <OperandKind Kind>
  static void pack_from_rows(RowPointers<const float> rows, const float* smoothing_scales,
                             Index count, Index n_size, const PanelView& panel) {
    if (n_size >= kPanelColumns)
      return pack_from_rows<Kind, true>({rows, smoothing_scales, count, n_size}, panel);
    pack_from_rows<Kind, false>({rows, smoothing_scales, count, n_size}, panel);
  }

  static SmoothedRowView get_column(const UnpackedMatrix<float>& matrix, Index column,
                                    Index k_begin, Index count) {
    return {matrix.pointers[column] + matrix.offset + k_begin,
            matrix.rhs_smoothing_scales + k_begin, count};
  }

  // Packs a column-major matrix: quantizes each column like an lhs row, then transposes.
  template <class GetColumnView, class GetScale>
  __attribute__((noinline)) static void pack_from_columns(const KBlock& block, Index first_column,
                                                          Index n_size,
                                                          GetColumnView get_column_view,
                                                          GetScale get_scale) {
    constexpr int kBlockSide = kLanes<Word>;
    for (Index column = first_column; column < first_column + kPanelColumns; column += kBlockSide) {
      alignas(kCacheLineBytes) Word quantized[kBlockSide][kKBlockSize];
      const Index count = max_index(0, min_index(kBlockSide, n_size - column));
      float* const scales = block.column_scales + column;
      for (Index i = 0; i < kBlockSide; ++i) scales[i] = i < count ? get_scale(column + i) : 0;
      for (Index i = 0; i < count; ++i) {
        quantize_row<kValuesPerWord, Encoding::kSigned>(get_column_view(column + i), {scales[i], 0},
                                                        quantized[i]);
      }
      Word* const destination = block.get_panel_words(first_column) + column - first_column;
      for (Index k = 0; k < block.word_count; k += kBlockSide) {
        Int32Vec block_vectors[kBlockSide];
        FASTLSTM_UNROLL
        for (int i = 0; i < kBlockSide; ++i)
          block_vectors[i] = i < count ? load(quantized[i] + k) : Int32Vec{};
        transpose(block_vectors);
        FASTLSTM_UNROLL
        for (int i = 0; i < kBlockSide; ++i) {
          if (k + i >= block.word_count) break;
          store(destination + get_packed_row<Math::kGroupWords>(k + i) * kPanelColumns,
                block_vectors[i]);
        }
      }
    }
    Math::template compute_corrections<OperandKind::kRhs>(get_panel(block, first_column),
                                                          block.word_count);
  }

  static void pack_panel(const UnpackedMatrix<float>& matrix, const KBlock& block, Index k_begin,
                         Index column) {
    if (matrix.integers) return pack_integers(matrix, block, k_begin, column);
    if (!matrix.is_column_major) {
      return pack_from_rows<OperandKind::kRhs>({matrix.pointers + k_begin, matrix.offset + column},
                                               matrix.rhs_smoothing_scales + k_begin,
                                               block.element_count, matrix.n - column,
                                               get_panel(block, column));
    }
    const auto get_column_view = [&](Index i) {
      return get_column(matrix, i, k_begin, block.element_count);
    };
    pack_from_columns(block, column, matrix.n, get_column_view,
                      [&](Index i) { return Math::choose_weight_scale(get_column_view(i)); });
  }

  static void pack(const UnpackedMatrix<float>& matrix, Index task_index, Index task_count,
                   float* packed) {
    pack_panels(matrix, task_index, task_count, packed,
                [&](const KBlock& block, Index k_begin, Index column) {
                  pack_panel(matrix, block, k_begin, column);
                });
  }

  // Quantizes one panel of lhs at a time, and multiplies it by the rhs of each target.
  static void compute_outer_product(const OuterProductParams<float>& params) {
    static_assert(kKBlockSize * kPanelColumns * sizeof(Word) <= kWorkspaceBytes);
    const Index k_size = params.targets[0].rhs.k;
    alignas(kCacheLineBytes) float scales[kPanelColumns];
    alignas(kCacheLineBytes) float corrections[kPanelColumns];
    Word* lhs[kPanelColumns];
    for (Index k_begin = 0; k_begin < k_size; k_begin += PackedLayout::kBlockElements) {
      const Index count = min_index(PackedLayout::kBlockElements, k_size - k_begin);
      const Index word_count = ceil_div(count, kValuesPerWord);
      // Each vector of columns is stored contiguously, so that the microkernel reads adjacent cache
      // lines.
      const PanelView panel{static_cast<Word*>(params.workspace), kLanes<Word>,
                            word_count * kLanes<Word>, scales, corrections};
      for (Index i = 0; i < kPanelColumns; ++i)
        lhs[i] = panel.get_words(0, int(i / kLanes<Word>)) + i % kLanes<Word>;
      for (Index column = params.lhs_columns.begin; column < params.lhs_columns.end;
           column += kPanelColumns) {
        const Index m = min_index(kPanelColumns, params.lhs_columns.end - column);
        pack_from_rows<OperandKind::kLhs>(
            {params.lhs.pointers + k_begin, params.lhs.offset + column},
            params.lhs_smoothing_scales + k_begin, count, m, panel);
        for (int t = 0; t < params.target_count; ++t) {
          const PackedMatrix<float>& rhs = params.targets[t].rhs;
          const KBlock block = PackedLayout(rhs.data, k_size, rhs.n).get_block(k_begin);
          DequantizationParams dequantization{.row_scales = scales,
                                              .row_offsets = corrections,
                                              .column_scales = block.column_scales,
                                              .column_sums = block.column_corrections};
          if constexpr (Math::kHasWinograd) {
            if (Math::should_use_winograd(m, word_count)) {
              dequantization.row_bias = reinterpret_cast<const Word*>(corrections);
              dequantization.column_bias = block.column_bias();
            }
          }
          matmul_rows<Math>({.m = m,
                             .n_range = {0, rhs.n},
                             .lhs = {lhs, 0},
                             .rhs = {block.words, block.row_count(), rhs.n},
                             .out = {params.targets[t].out + column, 0},
                             .init = k_begin ? AccumulatorInit::kAccumulate : params.init,
                             .lhs_stride = kLanes<Word>},
                            {0, m}, dequantization);
        }
      }
    }
  }

  static constexpr GemmKernels<float> kGemmKernels = {
      .values_per_element = kValuesPerWord,
      .get_packed_size = PackedLayout::get_packed_size,
      .compute_smoothing_scales = compute_smoothing_scales,
      .pack = pack,
      .matmul = Math::matmul,
      .compute_outer_product = compute_outer_product};
};

}  // namespace fastlstm::FASTLSTM_ISA
