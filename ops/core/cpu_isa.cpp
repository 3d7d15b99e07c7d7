#include "core/cpu_isa.h"

#include <cstdlib>
#include <string>

#include "base/error.h"

namespace fatops::detail {
namespace {

Isa widest_supported() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

IsaChoice choose() {
  const Isa widest = widest_supported();
  const char* request = std::getenv("FATOPS_CPU_ISA");
  if (request == nullptr || *request == '\0') return {widest, false};
  std::string usable;
  for (const Isa isa : compiled_isas()) {
    if (isa > widest) break;
    if (std::string(request) == isa_name(isa)) return {isa, true};
    usable += text(usable.empty() ? "" : ", ", isa_name(isa));
  }
  reject("FATOPS_CPU_ISA must name an instruction set that this processor runs (", usable, "), got '", request, "'");
}

}  // namespace

const char* isa_name(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
  return kNames[static_cast<int>(isa)];
}

std::vector<Isa> compiled_isas() {
#ifdef __x86_64__
  return {Isa::baseline, Isa::avx2, Isa::avx512};
#else
  return {Isa::baseline};
#endif
}

IsaChoice chosen_isa() {
  static const IsaChoice choice = choose();
  return choice;
}

}  // namespace fatops::detail
