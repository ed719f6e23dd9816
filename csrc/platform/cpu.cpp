#include "platform/cpu.h"

#include "platform/os.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fastlstm {
namespace {

#if defined(__x86_64__)
// __builtin_cpu_supports is not used, because it always returns false in a program linked by Zig.
struct Cpuid {
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_all_bits(unsigned word, unsigned bits) { return (word & bits) == bits; }

// XCR0 has a bit for each register set that the operating system saves on a context switch.
unsigned read_xcr0() {
  unsigned low = 0, high;
  if (has_all_bits(Cpuid(1).ecx, bit_OSXSAVE))
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

void detect_x86(CpuInfo& info) {
  constexpr unsigned kAvxRegisters = 0b110, kAvx512Registers = 0b1110'0000;
  constexpr unsigned kAvxVnni = 1 << 4;  // older compilers do not define bit_AVXVNNI
  const Cpuid vendor(0), basic(1), extended(7);
  const unsigned xcr0 = read_xcr0();
  info.avx2 = has_all_bits(xcr0, kAvxRegisters) && has_all_bits(basic.ecx, bit_AVX | bit_FMA) &&
              has_all_bits(extended.ebx, bit_AVX2);
  info.avx_vnni = info.avx2 && extended.eax >= 1 && has_all_bits(Cpuid(7, 1).eax, kAvxVnni);
  info.avx512 =
      info.avx2 && has_all_bits(xcr0, kAvx512Registers) &&
      has_all_bits(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  info.avx512_vnni = info.avx512 && has_all_bits(extended.ecx, bit_AVX512VNNI);
  // The family is the base family plus the extended family. Zen 5 is family 0x1a.
  const unsigned family = (basic.eax >> 8 & 0xf) + (basic.eax >> 20 & 0xff);
  info.has_extra_vector_adders = vendor.ebx == signature_AMD_ebx && family >= 0x1a;
  // Nearly all Intel CPUs with AVX-512 are Xeons, which have lower clock rates and a slower mesh
  // L3.
  if (vendor.ebx == signature_INTEL_ebx && info.avx512)
    info.speed = {.cycles_per_nanosecond = 2.5, .l3_bytes_per_cycle = 6};
}
#endif

CpuInfo detect_cpu() {
  CpuInfo info;
#if defined(__x86_64__)
  detect_x86(info);
#endif
#ifdef FASTLSTM_EMULATE
  info.avx512 = info.avx512_vnni = info.has_extra_vector_adders = true;
#endif
  info.sdot = os::has_sdot();
  if (const Index bytes = os::read_l2_bytes(); bytes > 0) info.l2_bytes = bytes;
  return info;
}

}  // namespace

const CpuInfo& get_cpu_info() {
  static const CpuInfo info = detect_cpu();
  return info;
}

}  // namespace fastlstm
