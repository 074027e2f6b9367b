// Chooses among the builds of the kernels. This file is compiled for the baseline.
#include "xla_ffi/cpu/runtime/backend.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <stdexcept>

namespace jaxgrad::cpu {

// Each is defined by one compilation of kernels.cc.
#define JAXGRAD_DECLARE_BUILD(name)           \
  namespace name {                            \
  void run_plan(const Plan&, const Threads&); \
  const char* plan_strategy(const Plan&);     \
  int64_t multiply_adds(int64_t);             \
  }
JAXGRAD_DECLARE_BUILD(baseline)
JAXGRAD_DECLARE_BUILD(avx2)
JAXGRAD_DECLARE_BUILD(avx512)

namespace {

struct Build {
  const char* name;
  int level;  // Of x86-64, as in -march=x86-64-v3.
  void (*run)(const Plan&, const Threads&);
  const char* (*strategy)(const Plan&);
  int64_t (*multiply_adds)(int64_t);
};

constexpr Build kBuilds[] = {
#ifdef JAXGRAD_HAS_BASELINE
    {"baseline", 2, baseline::run_plan, baseline::plan_strategy, baseline::multiply_adds},
#endif
#ifdef JAXGRAD_HAS_AVX2
    {"avx2", 3, avx2::run_plan, avx2::plan_strategy, avx2::multiply_adds},
#endif
#ifdef JAXGRAD_HAS_AVX512
    {"avx512", 4, avx512::run_plan, avx512::plan_strategy, avx512::multiply_adds},
#endif
};

std::span<const Build> usable_builds() {
  int level = 2;
#ifdef __x86_64__
  // These also ask whether the system saves the registers. The rest of x86-64-v3 (F16C, LZCNT,
  // MOVBE) is older than AVX2 on every processor.
  __builtin_cpu_init();
  const bool v3 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                  __builtin_cpu_supports("bmi2");
  const bool v4 = v3 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  level += v3 + v4;
#endif
  return {kBuilds, std::ranges::upper_bound(kBuilds, level, {}, &Build::level)};
}

std::atomic<const Build*> chosen{usable_builds().empty() ? nullptr : &usable_builds().back()};

}  // namespace

void run(const Plan& plan, const Threads& threads) {
  const FlushSubnormals as_xla_does;
  chosen.load()->run(plan, threads);
}

std::string strategy(const Plan& plan) { return chosen.load()->strategy(plan); }

int64_t multiply_adds(int64_t rounds) { return chosen.load()->multiply_adds(rounds); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : usable_builds()) names.push_back(build.name);
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

void use_instruction_set(const std::string& name) {
  for (const Build& build : usable_builds()) {
    if (build.name == name) return chosen.store(&build);
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

}  // namespace jaxgrad::cpu
