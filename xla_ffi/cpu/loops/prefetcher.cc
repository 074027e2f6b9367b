#include "xla_ffi/cpu/loops/prefetcher.h"

namespace jaxgrad::cpu::JAXGRAD_ISA {
namespace {

// With more at once, the core would wait for room to track them.
constexpr int64_t kMostLines = 24;

}  // namespace

void Prefetcher::add(const Maps& maps, const Channels& channels, const Region& region) {
  const int64_t item = real_bytes(maps.dtype);
  const Triple begin = for_axes([&](int a) { return std::max<int64_t>(region.begin[a], 0); });
  const Triple end =
      for_axes([&](int a) { return std::min(region.begin[a] + region.extent[a], maps.size[a]); });
  int64_t length = end[2] - begin[2], rows = end[1] - begin[1];
  if (length <= 0 || rows <= 0) return;
  if (length == maps.size[2]) length *= std::exchange(rows, 1);

  const bool has_channels_last = channels.stride == 1;
  if (!has_channels_last && maps.position_stride != 1) return;
  const int64_t bytes = item * (has_channels_last ? channels.count : length),
                stride = item * (has_channels_last ? maps.position_stride : channels.stride);
  for (int64_t d = begin[0]; d < end[0]; ++d) {
    for (int64_t h = begin[1]; h < begin[1] + rows; ++h) {
      const int64_t position = (d * maps.size[1] + h) * maps.size[2] + begin[2];
      const int64_t offset = channels.offset + position * maps.position_stride;
      add(static_cast<const std::byte*>(maps.data) + offset * item, bytes, stride,
          has_channels_last ? length : channels.count);
    }
  }
}

void Prefetcher::add(const Typed& array, const Extent& block) {
  const int64_t item = item_bytes(array);
  add(static_cast<const std::byte*>(array.data) + block.offset * item, block.width * item,
      block.pitch * item, block.rows);
}

void Prefetcher::add(const void* first, int64_t bytes, int64_t stride, int64_t count) {
  if (size_ == kMostRuns) return;
  if (stride < bytes + kCacheLineBytes) bytes += (std::exchange(count, 1) - 1) * stride;
  const int64_t lines = ceil_div(bytes, kCacheLineBytes);
  list_[size_++] = {reinterpret_cast<uintptr_t>(first), lines, stride, count};
  lines_ += count * lines;
  pace_ = std::max<int64_t>(work_ / std::max<int64_t>(lines_, 1), 1);
}

void Prefetcher::issue() {
  int64_t wanted = std::min(credit_ / pace_, kMostLines);
  for (credit_ %= pace_; wanted > 0 && next_ < size_;) {
    Runs& runs = list_[next_];
    const int64_t end = std::min(runs.lines, line_ + wanted);
    for (int64_t line = line_; line < end; ++line)
      prefetch_at(reinterpret_cast<const std::byte*>(runs.first), line * kCacheLineBytes);
    wanted -= end - line_, line_ = end;
    if (end < runs.lines) return;
    line_ = 0, runs.first += runs.stride, next_ += --runs.count == 0;
  }
}

}  // namespace jaxgrad::cpu::JAXGRAD_ISA
