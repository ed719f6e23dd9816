#include "python/module.h"

#include "gemm/int8_bounds.h"
#include "platform/cpu.h"
#include "python/arrays.h"
#include "threads/openmp.h"

namespace fastlstm {
namespace {

const char* get_split_name(const ExecutionPlan& plan) {
  if (plan.thread_count() == 1) return "none";
  if (plan.pipeline_block_steps) return "layers";
  if (plan.pipelines_input_gemm) return "input ahead";
  if (plan.team_size > 1) return plan.team_splits_batch ? "rows" : "units";
  return plan.shard_count > 1 ? "rows" : "directions";
}

py::dict describe_last_plan() {
  using namespace py::literals;
  const ExecutionPlan& plan = get_last_plan();
  return py::dict("threads"_a = plan.thread_count(), "split"_a = get_split_name(plan),
                  "crowded"_a = plan.is_contended);
}

py::array_t<double> compute_min_int8_scales(const py::array_t<double, py::array::c_style>& matrix) {
  py::array_t<double> scales(matrix.shape(0));
  for (Index row = 0; row < matrix.shape(0); ++row)
    scales.mutable_at(row) = compute_min_int8_scale(matrix.data(row, 0), matrix.shape(1), 0.5);
  return scales;
}

void define_runtime(py::module_& module) {
  module.def("get_available_isas", [] {
    py::list names;
    for (const std::string& name : available_isas()) names.append(name);
    return names;
  });
  module.def("get_l2_cache_bytes", [] { return get_cpu_info().l2_bytes; });
  module.def("has_openmp", openmp::is_compiled_in);
  module.def(
      "set_torch_parallel_api", [](std::uintptr_t parallel_for, std::uintptr_t get_num_threads) {
        using openmp::TorchParallelApi;
        openmp::set_torch_parallel_api(
            {reinterpret_cast<decltype(TorchParallelApi::parallel_for)>(parallel_for),
             reinterpret_cast<decltype(TorchParallelApi::get_num_threads)>(get_num_threads)});
      });
  module.def("get_usable_thread_count",
             [] { return get_process_runtime().executor.count_usable_threads(); });
  module.def("set_requested_thread_count", [](int thread_count) {
    get_process_runtime().executor.set_requested_threads(thread_count);
  });
  module.def("set_core_quota",
             [](int cores) { get_process_runtime().executor.set_core_quota(cores); });
  module.def("set_core_count_override",
             [](int cores) { get_process_runtime().executor.core_count_override = cores; });
  module.attr("MIN_TOKENS_TO_QUANTIZE") = kMinTokensToQuantize;
  module.attr("INT16_BLOCK_SIZE") = kInt16BlockSize;
  module.attr("MAX_INT16_BLOCK_NORM") = kMaxInt16BlockNorm;
  module.def("get_max_quantized_value", get_max_quantized_value);
  module.def("compute_min_int8_scales", compute_min_int8_scales);
  module.def("should_quantize", should_quantize);
  module.def("get_max_relative_error", get_max_relative_error);
  module.def("get_quantization_tolerance", get_quantization_tolerance);
  module.def("get_last_plan", describe_last_plan);
  module.def("free_idle_memory", [] { get_process_runtime().memory_pool.free_idle_memory(); });
}

}  // namespace

void define_python_api(py::module_& module) {
  record_main_thread();
  initialize_torch_detection();
  get_process_runtime();  // registers the fork handlers before any fork()
  import_numpy<float, double, bool, std::int16_t, std::int64_t>();
  define_runtime(module);
  define_layer(module);
  define_weights(module);
  define_stream(module);
  define_training(module);
}

}  // namespace fastlstm
