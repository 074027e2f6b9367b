#include "tests/emulator/traffic.h"

#include <algorithm>
#include <bit>

namespace jaxgrad::emulator {

Traffic::Traffic(std::span<const Buffer> buffers) : touched_(buffers.size()) {
  for (const Buffer& buffer : buffers)
    last_block_.emplace_back(2 * (buffer.bytes / kSectorBytes + 1));
}

void Traffic::access(const void* address, int lane, size_t buffer, int64_t offset, int bytes,
                     bool write) {
  const int64_t sector = offset / kSectorBytes;
  uint32_t& last_block = last_block_[buffer][2 * sector + write];
  touched_[buffer].overall += last_block == 0;
  touched_[buffer].by_block += last_block != totals_.blocks;
  last_block = static_cast<uint32_t>(totals_.blocks);

  auto site = std::ranges::find(sites_, address, &Site::address);
  if (site == sites_.end()) site = sites_.insert(site, Site{address});
  const uint32_t visit = site->visits[lane]++;
  if (visit == site->requests.size()) site->requests.emplace_back();
  Request& request = site->requests[visit];

  // Neighbouring lanes often share a sector, so search from the end.
  int i = request.count - 1;
  while (i >= 0 && request.sectors[i] != sector) --i;
  if (i < 0) request.sectors[i = request.count++] = sector;
  request.used[i] |= ((1u << bytes) - 1) << offset % kSectorBytes;
  ++totals_.lanes;
}

void Traffic::end_requests() {
  for (Site& site : sites_) {
    for (const Request& request : site.requests) {
      ++totals_.requests;
      totals_.sectors += request.count;
      for (int i = 0; i < request.count; ++i) totals_.used_bytes += std::popcount(request.used[i]);
    }
    site.requests.clear();
    std::ranges::fill(site.visits, 0);
  }
}

}  // namespace jaxgrad::emulator
