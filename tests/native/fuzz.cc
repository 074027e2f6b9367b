// Runs seeded random calls through the planners and every build of the CPU kernels.
//
//   fuzz FIRST_SEED COUNT
//
// Each result must be right, wholly written, within its guards, and the same for any thread count.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "tests/native/layer_trials.h"
#include "xla_ffi/cpu/runtime/backend.h"
#include "xla_ffi/cpu/runtime/memory.h"
#include "xla_ffi/plan/check.h"

namespace jaxgrad::fuzz {
namespace {

// A new thread for each task. They may outlive the call, as those of XLA's pool do. XLA may also
// run a task in the thread that schedules it, as this does if its count is `kInline`.
class TestThreads final : public cpu::Threads {
 public:
  static constexpr int64_t kInline = 8;

  explicit TestThreads(int64_t count) : count_(count) {}
  int64_t count() const override { return count_; }
  void schedule(std::function<void()> task) const override {
    used_ = true;
    if (count_ == kInline) return task();
    started_.emplace_back(std::move(task));
  }
  bool were_used() const { return used_; }

 private:
  const int64_t count_;
  mutable bool used_ = false;
  mutable std::vector<std::jthread> started_;
};

void check_values(const Trial& trial) {
  for (size_t r = 0; r < trial.results.size(); ++r) {
    const Tensor& result = trial.results[r];
    require(result.guards_intact(), "result ", r, " was overrun");
    const int bytes = result.type.bytes;
    const double epsilon = result.type.epsilon(), carried = std::min(epsilon, 0x1p-23);
    for (int64_t i = 0; i < result.size(); ++i) {
      if (trial.values.empty()) {
        require(std::memcmp(result.data() + i * bytes,
                            trial.operands[0].data() + trial.sources[i] * bytes, bytes) == 0,
                "element ", i, " is wrong");
        continue;
      }
      // Sums of small integers are exact until they are stored. Means have a division as well.
      const Number want = trial.values[r][i], error = result[i] - want;
      const double size = std::abs(want.real()) + std::abs(want.imag());
      const double allowed = size * (epsilon / 2 + (trial.slack ? 4 * carried : 0)) +
                             trial.slack * std::max(carried, 0x1p-44);
      require(std::abs(error.real()) <= allowed && std::abs(error.imag()) <= allowed, "element ", i,
              " of result ", r, " is wrong");
    }
  }
}

// Gives whether the call was shared among threads.
bool run(Trial& trial, Tensor& scratch, int64_t thread_count) {
  std::vector<Array> operands, results;
  for (const Tensor& operand : trial.operands) operands.push_back(operand.array());
  for (Tensor& result : trial.results) {
    result.poison();
    results.push_back(result.array());
  }
  scratch.poison();
  if (trial.has_scratch) results.push_back(scratch.array());
  const std::vector<Ints> attributes(trial.attributes.begin(), trial.attributes.end());
  const Call call{operands, results, attributes, trial.reals};

  const TestThreads threads(thread_count);
  cpu::run(std::ranges::find(kKernels, trial.kernel, &Kernel::name)->plan(call).value(), threads);
  require(scratch.guards_intact(), "the scratch was overrun");
  return threads.were_used();
}

void describe(const Trial& trial) {
  for (const auto* tensors : {&trial.operands, &trial.results}) {
    for (const Tensor& t : *tensors)
      std::printf("  dtype %d of %d bytes %s\n", static_cast<int>(t.type.dtype), t.type.bytes,
                  to_text(t.shape).c_str());
  }
  for (const Shape& attribute : trial.attributes)
    std::printf("  attribute %s\n", to_text(attribute).c_str());
}

}  // namespace
}  // namespace jaxgrad::fuzz

int main(int argc, char** argv) {
  using namespace jaxgrad;
  using namespace jaxgrad::fuzz;
  if (argc != 3) return std::puts("usage: fuzz FIRST_SEED COUNT"), 2;
  const int first = std::atoi(argv[1]), count = std::atoi(argv[2]);
  int threaded = 0;
  for (int seed = first; seed < first + count; ++seed) {
    LayerTrials trials(seed);
    Tensor::start_lines = trials.below(2);
    cpu::set_bypass_bytes(trials.below(4) ? 0 : INT64_MAX);
    Trial trial = trials.make(seed);
    Tensor scratch(
        {DType::kOther, 1},
        {trial.least_scratch + (trials.below(4) ? trials.below(1 << trials.below(19)) : 0)}, 16);
    for (const std::string& name : cpu::instruction_sets()) {
      cpu::use_instruction_set(name);
      try {
        const bool shared = run(trial, scratch, 2 + trials.below(7));
        check_values(trial);
        if (!shared) continue;
        ++threaded;
        std::vector<std::vector<uint8_t>> before;
        for (const Tensor& result : trial.results) before.push_back(result.contents());
        run(trial, scratch, 1);
        for (size_t r = 0; r < before.size(); ++r)
          require(before[r] == trial.results[r].contents(), "one thread gives other bits");
      } catch (const std::exception& error) {
        std::printf("seed %d, %s, %s: %s\n", seed, trial.kernel.c_str(), name.c_str(),
                    error.what());
        describe(trial);
        return 1;
      }
    }
  }
  std::printf("%d shapes passed on", count);
  for (const std::string& name : cpu::instruction_sets()) std::printf(" %s", name.c_str());
  std::printf("; %d runs used threads\n", threaded);
}
