// The packed layout and the GEMM that int16 and int8 share.
//
// Both operands are smoothed first; see smoothing.h. Each k-block of each lhs row is then quantized
// dynamically with its own scale, so a row's result is independent of the other rows and no
// calibration is needed. rhs has one scale per column.
#pragma once

#include "gemm/blocking.h"
#include "gemm/infinite_rows.h"
#include "gemm/quantization.h"

namespace fastlstm::FASTLSTM_ISA {

// The memory layout of a packed, quantized rhs.
template <int ValuesPerWord, int GroupWords>
struct FixedPointLayout {
  static constexpr Index kBlockElements = kKBlockSize * ValuesPerWord;

  struct alignas(kCacheLineBytes) Header {
    float max_lhs_scale;  // an lhs row with a larger scale gets a residual pass
    bool is_smoothed;
    bool is_prequantized;  // true for the weights of a quantized layer
    bool has_residuals = false;
    // If set, an lhs row whose scale is NaN or exceeds max_residual_scale is multiplied in float32.
    UnpackedMatmul<float> float_fallback = nullptr;
    const float* const* float_columns = nullptr;
    float max_residual_scale = 0;
  };

  struct KBlock {
    Index element_count;
    Index word_count;
    float* column_scales;
    // With Encoding::kOffset, the sum of each dequantized column. In int16, the Winograd column
    // bias.
    float* column_corrections;
    Word* words;

    Index row_count() const { return count_packed_rows<GroupWords>(word_count); }
    Word* get_panel_words(Index column) const { return words + column * row_count(); }
    Word* column_bias() const { return reinterpret_cast<Word*>(column_corrections); }

    // Returns the dequantized weights of row `element`, for the vector that starts at `column`.
    FASTLSTM_INLINE FloatVec dequantize(Index element, Index column) const {
      constexpr int kBits = 32 / ValuesPerWord;
      const Index panel_column = column % kPanelWidth<float>;
      const Int32Vec word = load(
          get_panel_words(column - panel_column) +
          get_packed_row<GroupWords>(element % word_count) * kPanelWidth<float> + panel_column);
      const Int32Vec integers =
          Int32Vec(Uint32Vec(word) << (32 - kBits - int(element / word_count) * kBits)) >>
          (32 - kBits);
      return __builtin_convertvector(integers, FloatVec) * load(column_scales + column);
    }
  };

  FixedPointLayout(const float* packed, Index k, Index n)
      : data(const_cast<float*>(packed)), k_size(k), padded_n(round_up(n, kPanelWidth<float>)) {}

  static Index get_packed_size(Index k, Index n) {
    return FixedPointLayout(nullptr, k, n).get_block_offset(k);
  }

  Header& header() const { return *reinterpret_cast<Header*>(data); }
  float* lhs_smoothing_scales() const { return data + kHeaderFloats; }
  // The quantization residuals, which are stored after this matrix if header().has_residuals.
  FixedPointLayout residuals() const { return {data + get_block_offset(k_size), k_size, padded_n}; }
  KBlock get_block(Index k_begin) const {
    const Index count = min_index(kBlockElements, k_size - k_begin);
    float* const block_data = data + get_block_offset(k_begin);
    return {count, ceil_div(count, ValuesPerWord), block_data, block_data + padded_n,
            reinterpret_cast<Word*>(block_data + 2 * padded_n)};
  }

  float* data;
  Index k_size;
  Index padded_n;

 private:
  static constexpr Index kHeaderFloats = sizeof(Header) / sizeof(float);

  Index get_block_offset(Index k) const {
    return kHeaderFloats + round_up(k_size, kHeaderFloats) +
           (2 * ceil_div(k, kBlockElements) +
            count_packed_rows<GroupWords>(ceil_div(k, ValuesPerWord))) *
               padded_n;
  }
};

// Math supplies kLhsEncoding, kHasWinograd, accumulate and choose_quantization.
template <class Math, int ValuesPerWord, int GroupWords = 0>
struct FixedPoint {
  using Real = float;
  using Operand = Word;
  using PackedLayout = FixedPointLayout<ValuesPerWord, GroupWords>;
  using Header = typename PackedLayout::Header;
  using KBlock = typename PackedLayout::KBlock;
  static constexpr bool kIsQuantized = true;
  static constexpr int kValuesPerWord = ValuesPerWord;
  static constexpr int kGroupWords = GroupWords;

  static FloatVec apply_epilogue(FloatVec initial, Int32Vec accumulators,
                                 const DequantizationParams& scales, int row, Index column) {
    if constexpr (Math::kLhsEncoding == Encoding::kOffset) {
      initial =
          fma(load(scales.column_sums + column), splat<FloatVec>(scales.row_offsets[row]), initial);
    }
    const FloatVec dequantized =
        __builtin_convertvector(accumulators, FloatVec) * load(scales.column_scales + column);
    return fma(dequantized, splat<FloatVec>(scales.row_scales[row]), initial);
  }

  // One k-block of up to kMaxRows lhs rows, quantized into the L1-resident workspace.
  struct QuantizedLhs {
    static constexpr Index kMaxRows = 8 * kTileRows;
    // One cache line of padding maps the rows to different cache sets.
    using Row = Word[kKBlockSize + kCacheLineBytes / sizeof(Word)];
    static_assert(kMaxRows * sizeof(Row) <= kWorkspaceBytes);

    // Each loop covers all rows, so that the dependency chains of different rows overlap.
    template <class GetRow>
    FASTLSTM_INLINE QuantizedLhs(Index count, GetRow get_row, const Header& header, void* workspace)
        : row_count(count) {
      for (Index r = 0; r < row_count; ++r) {
        const QuantizationParams quantization = Math::choose_quantization(get_row(r), header);
        scales[r] = quantization.scale;
        offsets[r] = quantization.offset;
        words[r] = static_cast<Row*>(workspace)[r];
      }
      for (Index r = 0; r < row_count; ++r) {
        quantize_row<ValuesPerWord, Math::kLhsEncoding>(get_row(r), {scales[r], offsets[r]},
                                                        words[r]);
      }
    }

    QuantizedLhs(const QuantizedLhs& source, const Index* selected_rows, Index count)
        : row_count(count) {
      for (Index n = 0; n < row_count; ++n) {
        words[n] = source.words[selected_rows[n]];
        scales[n] = source.scales[selected_rows[n]];
        offsets[n] = source.offsets[selected_rows[n]];
      }
    }

    Index row_count;
    Word* words[kMaxRows];
    float scales[kMaxRows];
    float offsets[kMaxRows];
  };

  __attribute__((noinline)) static void matmul_k_block(const GemmParams<float>& params,
                                                       const QuantizedLhs& lhs, const KBlock& block,
                                                       bool may_use_winograd, float* const* out,
                                                       AccumulatorInit init) {
    DequantizationParams scales{.row_scales = lhs.scales,
                                .row_offsets = lhs.offsets,
                                .column_scales = block.column_scales,
                                .column_sums = block.column_corrections};
    [[maybe_unused]] Word row_bias[QuantizedLhs::kMaxRows];
    if constexpr (Math::kHasWinograd) {
      if (may_use_winograd && Math::should_use_winograd(lhs.row_count, block.word_count)) {
        for (Index r = 0; r < lhs.row_count; ++r)
          row_bias[r] = Math::compute_row_bias(lhs.words[r], block.word_count);
        scales.row_bias = row_bias;
        scales.column_bias = block.column_bias();
      }
    }
    matmul_rows<Math>({.m = lhs.row_count,
                       .n_range = params.n_range,
                       .lhs = {lhs.words, 0},
                       .rhs = {block.words, block.row_count(), params.rhs.n},
                       .out = {out, params.out.offset},
                       .init = init,
                       .bias = params.bias,
                       .reverse_panel_order = params.reverse_panel_order,
                       .prefetch_queue = params.prefetch_queue},
                      {0, lhs.row_count}, scales);
  }

  // Adds the GEMM of the quantization residuals, for the rows whose scale exceeds max_lhs_scale.
  template <class GetRow>
  static void run_residual_pass(const GemmParams<float>& params, const PackedLayout& layout,
                                Index k_begin, const QuantizedLhs& lhs, GetRow get_row,
                                float* const* out) {
    Index selected_rows[QuantizedLhs::kMaxRows];
    float* selected_out[QuantizedLhs::kMaxRows];
    Index count = 0;
    for (Index r = 0; r < lhs.row_count; ++r) {
      selected_rows[count] = r;
      selected_out[count] = out[r];
      count += lhs.scales[r] > layout.header().max_lhs_scale;
    }
    if (count == 0) return;
    if (layout.header().has_residuals) {
      matmul_k_block(params, QuantizedLhs(lhs, selected_rows, count),
                     layout.residuals().get_block(k_begin),
                     /*may_use_winograd=*/false, selected_out, AccumulatorInit::kAccumulate);
    }
    const auto get_residual = [&](Index n) {
      const Index r = selected_rows[n];
      return ResidualRowView<Math::kLhsEncoding>{get_row(r), {lhs.scales[r], lhs.offsets[r]}};
    };
    matmul_k_block(params, QuantizedLhs(count, get_residual, layout.header(), params.workspace),
                   layout.get_block(k_begin), /*may_use_winograd=*/true, selected_out,
                   AccumulatorInit::kAccumulate);
  }

  // Accumulates one k-block of a row that contains an infinity. The residuals supply the signs of
  // the weights that were quantized to zero.
  static void matmul_infinite_row(const PackedLayout& layout, Index k_begin,
                                  const SmoothedRowView& row, Range n_range, float* out) {
    const KBlock block = layout.get_block(k_begin);
    const bool has_residuals = layout.header().has_residuals;
    const KBlock residuals = has_residuals ? layout.residuals().get_block(k_begin) : KBlock{};
    const auto get_value = [&](Index k) { return row.values[k] * row.smoothing_scales[k]; };
    const auto load_weights = [&](Index k, Index column) {
      const FloatVec weights = block.dequantize(k, column);
      return has_residuals ? weights + residuals.dequantize(k, column) : weights;
    };
    accumulate_infinite_row(row.count, get_value, load_weights, n_range, out);
  }

  // matmul_k_block for the case that some row's scale is NaN or exceeds max_lhs_scale. `params`
  // describes only the rows of `lhs`, and this k-block.
  template <class GetRow>
  __attribute__((noinline)) static void matmul_k_block_with_outliers(GemmParams<float> params,
                                                                     const PackedLayout& layout,
                                                                     Index k_begin,
                                                                     QuantizedLhs& lhs,
                                                                     GetRow get_row) {
    const Header& header = layout.header();
    // The backward GEMMs have no record of the weights that were quantized to zero, so there an
    // infinity gives NaN.
    const bool propagates_infinities = header.is_prequantized || header.has_residuals;
    float* const* const out = params.out.pointers;
    Index float_rows[QuantizedLhs::kMaxRows];
    Index float_count = 0;
    for (Index r = 0; r < lhs.row_count; ++r) {
      const bool is_float_row =
          header.float_fallback
              ? !(lhs.scales[r] <= header.max_residual_scale)
              : propagates_infinities && __builtin_isnan(lhs.scales[r]) && has_infinity(get_row(r));
      if (!is_float_row) continue;
      float_rows[float_count++] = r;
      // With a zero scale, the integer GEMM only initializes this row's output.
      lhs.scales[r] = lhs.offsets[r] = 0;
    }
    if (!header.float_fallback || float_count < lhs.row_count) {
      matmul_k_block(params, lhs, layout.get_block(k_begin), header.is_smoothed, out, params.init);
      run_residual_pass(params, layout, k_begin, lhs, get_row, out);
      params.init = AccumulatorInit::kAccumulate;
    }
    if (float_count == 0) return;
    if (header.float_fallback)
      return run_float_fallback(params, header, k_begin, float_rows, float_count);
    for (Index n = 0; n < float_count; ++n) {
      matmul_infinite_row(layout, k_begin, get_row(float_rows[n]), params.n_range,
                          out[float_rows[n]] + params.out.offset);
    }
  }

  static void run_float_fallback(GemmParams<float> params, const Header& header, Index k_begin,
                                 const Index* rows, Index count) {
    float* values[QuantizedLhs::kMaxRows];
    float* out[QuantizedLhs::kMaxRows];
    for (Index n = 0; n < count; ++n) {
      values[n] = params.lhs.pointers[rows[n]];
      out[n] = params.out.pointers[rows[n]];
    }
    params.m = count;
    params.lhs.pointers = values;
    params.out.pointers = out;
    header.float_fallback(params, {.pointers = header.float_columns,
                                   .is_column_major = true,
                                   .k = params.rhs.k,
                                   .n = params.rhs.n,
                                   .offset = k_begin});
  }

  static void matmul(const GemmParams<float>& params) {
    const PackedLayout layout(params.rhs.data, params.rhs.k, params.rhs.n);
    const Header& header = layout.header();
    const Index part_count = ceil_div(params.m, QuantizedLhs::kMaxRows);
    for (Index part_index = 0; part_index < part_count; ++part_index) {
      const Range rows = partition_range({0, params.m}, part_index, part_count);
      float* const* const values = params.lhs.pointers + rows.begin;
      float* const* const out = params.out.pointers + rows.begin;
      for (Index k = 0; k < layout.k_size; k += PackedLayout::kBlockElements) {
        const KBlock block = layout.get_block(k);
        const auto get_row = [values, offset = params.lhs.offset + k,
                              smoothing_scales = layout.lhs_smoothing_scales() + k,
                              count = block.element_count](Index r) {
          return SmoothedRowView{values[r] + offset, smoothing_scales, count};
        };
        QuantizedLhs lhs(size(rows), get_row, header, params.workspace);
        const AccumulatorInit init = k ? AccumulatorInit::kAccumulate : params.init;
        bool has_outliers = false;
        for (Index r = 0; r < lhs.row_count; ++r)
          has_outliers |= !(lhs.scales[r] <= header.max_lhs_scale);
        if (has_outliers) {
          GemmParams<float> block_params = params;
          block_params.lhs = {values, params.lhs.offset + k};
          block_params.rhs.k = block.element_count;
          block_params.out.pointers = out;
          block_params.init = init;
          matmul_k_block_with_outliers(block_params, layout, k, lhs, get_row);
        } else {
          matmul_k_block(params, lhs, block, header.is_smoothed, out, init);
        }
      }
    }
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
