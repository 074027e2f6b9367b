// The memory limit: reads every source and writes every result, and does nothing else.
#include "cuda/common/memory.cuh"

namespace jaxgrad::cuda {
namespace {

// As in the elementwise kernels: enough bytes in flight, and as many blocks as possible.
constexpr int kSlots = 2;
constexpr int kBuffers = LimitPlan::kMaxBuffers;

// A buffer as aligned vectors, and the bytes before and after them.
struct Share {
  std::byte* data;
  int64_t vectors;
  int per_block, head, tail;

  template <typename OnVector, typename OnByte>
  __device__ __forceinline__ void visit(OnVector on_vector, OnByte on_byte) const {
    const int thread = threadIdx.x;
#pragma unroll
    for (int u = 0; u < kSlots; ++u) {
      const int i = thread + u * kThreads;
      const int64_t vector = int64_t{blockIdx.x} * per_block + i;
      if (i < per_block && vector < vectors) {
        on_vector(u, reinterpret_cast<uint4*>(data + head) + vector);
      }
    }
    if (blockIdx.x == 0 && thread < head + tail) {
      on_byte(data + thread + (thread < head ? 0 : vectors * kVectorBytes));
    }
  }
};

struct Args {
  Share sources[kBuffers], results[kBuffers];
};

__global__ void __launch_bounds__(kThreads, kBlocksAt64Registers)
    limit(const __grid_constant__ Args args) {
  uint4 read[kBuffers][kSlots] = {};
  uint32_t mixed = 0;
#pragma unroll
  for (int b = 0; b < kBuffers; ++b) {
    args.sources[b].visit([&](int u, const uint4* vector) { read[b][u] = load(vector); },
                          [&](const std::byte* byte) { mixed ^= load_packed(byte); });
  }
#pragma unroll
  for (const auto& vectors : read) {
#pragma unroll
    for (const uint4& vector : vectors) mixed ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  // Every load feeds this vote, so none can be left out, even by a thread that writes nothing.
  mixed = __ballot_sync(~0u, mixed != 0);
#pragma unroll
  for (const Share& result : args.results) {
    result.visit([&](int, uint4* vector) { store(vector, uint4{mixed, mixed, mixed, mixed}); },
                 [&](std::byte* byte) { store(byte, static_cast<uint8_t>(mixed)); });
  }
}

Share share_of(const LimitPlan::Buffer& buffer, int64_t blocks) {
  const int64_t to_aligned = -reinterpret_cast<uintptr_t>(buffer.data) % kVectorBytes;
  const int64_t head = std::min(to_aligned, buffer.bytes);
  const int64_t vectors = (buffer.bytes - head) / kVectorBytes;
  return {buffer.data, vectors, static_cast<int>(round_up(ceil_div(vectors, blocks), kWarp)),
          static_cast<int>(head), static_cast<int>((buffer.bytes - head) % kVectorBytes)};
}

}  // namespace

void enqueue(const LimitPlan& plan, Queue& queue) {
  int64_t largest = 0;
  for (int b = 0; b < kBuffers; ++b) {
    largest = std::max({largest, plan.sources[b].bytes, plan.results[b].bytes});
  }
  const int64_t blocks = ceil_div(largest, kSlots * kThreads * kVectorBytes);
  Args args;
  for (int b = 0; b < kBuffers; ++b) {
    args.sources[b] = share_of(plan.sources[b], blocks);
    args.results[b] = share_of(plan.results[b], blocks);
  }
  queue.launch<limit>("limit", {blocks}, args);
}

}  // namespace jaxgrad::cuda
