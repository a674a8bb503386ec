#include "kernels/cpu/kernel_tables.h"

#include <map>

#include "hwy/highway.h"
#include "hwy/targets.h"

namespace narrowcast::cpu {

#define NC_DECLARE_LEVEL(TARGET, NAMESPACE)                               \
  namespace NAMESPACE {                                                   \
  QuantizeKernels SelectQuantize(Dtype input, const Format& format);      \
  DequantizeKernels SelectDequantize(const Format& format, Dtype output); \
  CastKernels SelectCast(Dtype input, Dtype output);                      \
  LinearKernels SelectLinear(const Format& format);                       \
  MlpKernels SelectMlp();                                                 \
  }
HWY_VISIT_TARGETS(NC_DECLARE_LEVEL)

namespace {

const char* GetLevelName(int64_t target) {
  if (target == HWY_AVX3_ZEN4) return "avx512bf16";
  if (target == HWY_AVX3) return "avx512";
  if (target == HWY_AVX2) return "avx2";
  if (target == HWY_SSE4) return "sse4";
  if (target == HWY_SSE2) return "sse2";
  if (target == HWY_NEON_WITHOUT_AES) return "neon";
  return hwy::TargetName(target);
}

}  // namespace

std::vector<KernelTable> GetSupportedKernelTables() {
  // Highway assigns lower numbers to faster targets.
  std::map<int64_t, KernelTable> compiled_tables;
#define NC_ADD_LEVEL(TARGET, NAMESPACE)                                              \
  compiled_tables[TARGET] = {GetLevelName(TARGET),        NAMESPACE::SelectQuantize, \
                             NAMESPACE::SelectDequantize, NAMESPACE::SelectCast,     \
                             NAMESPACE::SelectLinear,     NAMESPACE::SelectMlp};
  HWY_VISIT_TARGETS(NC_ADD_LEVEL)
  std::vector<KernelTable> tables;
  for (const auto& [target, table] : compiled_tables) {
    if ((hwy::SupportedTargets() & target) != 0) tables.push_back(table);
  }
  return tables;
}

}  // namespace narrowcast::cpu
