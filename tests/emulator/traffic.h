// What a profiler would say about a kernel's use of global memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tests/emulator/device.h"

namespace jaxgrad::emulator {

// A request is one load or store instruction of one warp. Lanes do not run in step here, so the
// nth access that each lane makes from one place in the code, since the last barrier, is taken to
// be one request. Buffers are taken to begin on a sector, as XLA's do.
class Traffic {
 public:
  static constexpr int kSectorBytes = 32;

  struct Totals {
    int64_t blocks = 0, requests = 0, lanes = 0;
    int64_t sectors = 0, used_bytes = 0;  // Summed over requests.
  };
  // Sectors read plus sectors written, each counted once for each block, and once in all.
  struct Touched {
    int64_t by_block = 0, overall = 0;
  };

  explicit Traffic(std::span<const Buffer> buffers);

  void begin_block() { ++totals_.blocks; }
  void access(const void* site, int lane, size_t buffer, int64_t offset, int bytes, bool write);
  // The running warp has stopped at a barrier or has finished.
  void end_requests();

  const Totals& totals() const { return totals_; }
  const std::vector<Touched>& touched() const { return touched_; }

 private:
  struct Request {
    int count = 0;
    int64_t sectors[32];
    uint32_t used[32];  // A bit for each byte.
  };
  struct Site {
    const void* address;
    uint32_t visits[32] = {};
    std::vector<Request> requests = {};
  };

  Totals totals_;
  std::vector<Touched> touched_;
  std::vector<std::vector<uint32_t>> last_block_;  // For each buffer, sector and direction.
  std::vector<Site> sites_;
};

}  // namespace jaxgrad::emulator
