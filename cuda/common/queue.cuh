// How kernels are launched, the limits that launches keep to, and the launcher of each plan.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/common/platform.cuh"
#include "xla_ffi/plan/plans.h"

namespace jaxgrad::cuda {

inline constexpr int kWarp = 32;
// Eight warps: several blocks share an SM, so one's loads overlap another's arithmetic.
inline constexpr int kThreads = 256;
// What fills an H100: 132 SMs of 2048 threads. It is not read from the device, so that the order
// of a sum is the same on every GPU.
inline constexpr int64_t kFullGrid = 1056;
// Two blocks an SM: with fewer, too few loads are in flight to keep the memory busy.
inline constexpr int64_t kThinGrid = kFullGrid / 4;
// Six blocks of this size fit in an H100's SM, and it is below the 48 KiB that needs no opt-in.
inline constexpr int kSharedBudget = 37 << 10;

// Each kernel names the blocks that must fit on an SM, which caps its registers. Left to itself,
// ptxas aims for 32 registers, and spills or recomputes addresses to get there.
inline constexpr int kBlocksAt64Registers = 4, kBlocksAt80Registers = 3, kBlocksAt128Registers = 2;

// Of `blocks` blocks, each `sharing` read the same part of an operand. This is how many of those
// one block should stand in for, so as to read it once.
inline int copies_of(int64_t sharing, int64_t blocks) {
  // Beyond this the operand's share of the traffic is too small to matter.
  constexpr int64_t kMaxCopies = 32;
  // Half a full grid still covers the memory's latency.
  int64_t copies = std::clamp<int64_t>(blocks / (kFullGrid / 2), 1, kMaxCopies);
  while (sharing % copies) --copies;
  return static_cast<int>(copies);
}

struct Grid {
  int64_t blocks;
  int threads = kThreads;
  int64_t shared_bytes = 0;
};

// A stream, or a rehearsal that only notes what would be launched. Launchers cannot tell them
// apart, so the strategy that is reported is the one that runs.
class Queue {
 public:
  explicit Queue(Stream stream) : stream_(stream) {}
  static Queue rehearsal(std::string& names) {
    Queue queue(nullptr);
    queue.names_ = &names;
    return queue;
  }

  template <auto kKernel, typename Args>
  void launch(const char* name, const Grid& grid, const Args& args) {
    static_assert(sizeof(Args) <= 4096, "CUDA's limit on a kernel's parameters");
    // Grids have only an x axis, since y and z end at 65,535.
    if (grid.blocks > INT32_MAX) throw std::length_error("the array is too large for one grid");
    if (names_) {
      *names_ += (names_->empty() ? "" : " + ") + std::string(name);
    } else {
      launch_kernel<kKernel>(stream_, grid.blocks, grid.threads, grid.shared_bytes, args);
    }
  }

 private:
  Stream stream_;
  std::string* names_ = nullptr;
};

void enqueue(const CopyPlan& plan, Queue& queue);
void enqueue(const ReducePlan& plan, Queue& queue);
void enqueue(const MultiplyPlan& plan, Queue& queue);
void enqueue(const MultiplyGradPlan& plan, Queue& queue);
void enqueue(const RaggedExpandPlan& plan, Queue& queue);
void enqueue(const SegmentSumPlan& plan, Queue& queue);
void enqueue(const MirrorPlan& plan, Queue& queue);
void enqueue(const FoldPlan& plan, Queue& queue);
void enqueue(const PoolPlan& plan, Queue& queue);
void enqueue(const PoolGradPlan& plan, Queue& queue);
void enqueue(const MaxPoolPlan& plan, Queue& queue);
void enqueue(const MaxPoolGradPlan& plan, Queue& queue);
void enqueue(const EdgeSumPlan& plan, Queue& queue);
void enqueue(const EdgeTakePlan& plan, Queue& queue);
void enqueue(const EdgeDotsPlan& plan, Queue& queue);
void enqueue(const ResizePlan& plan, Queue& queue);
void enqueue(const LimitPlan& plan, Queue& queue);
template <typename P>
  requires std::is_base_of_v<Convolution, P> || std::is_base_of_v<Normalization, P> ||
           std::is_base_of_v<Exponentials, P> || std::is_base_of_v<Attention, P> ||
           std::is_same_v<ProductPlan, P>
void enqueue(const P&, Queue&) {
  throw std::invalid_argument("on a GPU, this op is left to XLA and cuDNN");
}

// The product with `scale`, unrounded, in place of the plan's y.
void enqueue_scaled(const MultiplyPlan& plan, double scale, Queue& queue);

}  // namespace jaxgrad::cuda
