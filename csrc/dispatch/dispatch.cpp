#include "dispatch/dispatch.h"

#include <stdexcept>

#include "platform/cpu.h"

namespace fastlstm {

#define FASTLSTM_DECLARE_TABLES(isa)                     \
  namespace isa {                                        \
  extern const FloatKernelTables kFloatKernelTables;     \
  extern const IntegerKernelTables kIntegerKernelTables; \
  }
FASTLSTM_DECLARE_TABLES(generic)
FASTLSTM_DECLARE_TABLES(avx2)
FASTLSTM_DECLARE_TABLES(avxvnni)
FASTLSTM_DECLARE_TABLES(avx512)
FASTLSTM_DECLARE_TABLES(avx512vnni)
FASTLSTM_DECLARE_TABLES(sdot)

namespace {

std::vector<IsaKernels> detect_supported_isas() {
  std::vector<IsaKernels> isas = {
      {"generic", generic::kFloatKernelTables, generic::kIntegerKernelTables}};
#ifdef __x86_64__
  if (get_cpu_info().avx2)
    isas.push_back({"avx2", avx2::kFloatKernelTables, avx2::kIntegerKernelTables});
#ifdef FASTLSTM_AVXVNNI
  if (get_cpu_info().avx_vnni)
    isas.push_back({"avxvnni", avx2::kFloatKernelTables, avxvnni::kIntegerKernelTables});
#endif
#ifdef FASTLSTM_AVX512
  if (get_cpu_info().avx512)
    isas.push_back({"avx512", avx512::kFloatKernelTables, avx512::kIntegerKernelTables});
  if (get_cpu_info().avx512_vnni)
    isas.push_back({"avx512vnni", avx512::kFloatKernelTables, avx512vnni::kIntegerKernelTables});
#endif
#elif defined(__aarch64__)
  if (get_cpu_info().sdot)
    isas.push_back({"sdot", generic::kFloatKernelTables, sdot::kIntegerKernelTables});
#endif
  return isas;
}

// Intentionally leaked: other threads may still be running during process exit.
const std::vector<IsaKernels>& get_supported_isas() {
  static const auto& isas = *new std::vector<IsaKernels>(detect_supported_isas());
  return isas;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const IsaKernels& kernels : get_supported_isas()) names.emplace_back(kernels.isa);
  return names;
}

const IsaKernels& find_isa_kernels(const std::string& isa) {
  if (isa.empty()) return get_supported_isas().back();
  for (const IsaKernels& kernels : get_supported_isas()) {
    if (isa == kernels.isa) return kernels;
  }
  std::string supported;
  for (const std::string& name : available_isas())
    supported += (supported.empty() ? "" : ", ") + name;
  throw std::invalid_argument("isa is \"" + isa +
                              "\", expected one that this CPU supports: " + supported);
}

}  // namespace fastlstm
