// Keeps XLA's large buffers mapped from one run of a program to the next.
//
// XLA:CPU allocates its temporaries for each run. The C library maps a large block afresh and
// unmaps it when it is freed, so every step faults all its pages in again. `mallopt` cannot stop
// that on XLA's worker threads, whose arenas hold 64 MiB at most, and jaxlib takes no allocator.
// So this points jaxlib's own imports of the allocation functions at `KeptBlocks`. Every block is
// still the C library's, so it does not matter who frees one, or whether this is on by then.
#pragma once

#include <cstdint>

namespace jaxgrad::cpu {

// Turns recycling on or off, and gives whether it is now on. It needs glibc. Off, it holds nothing,
// and jaxlib's imports are as they were.
bool recycle_buffers(bool on);

// The bytes that are free, and held for reuse.
int64_t recycled_bytes();

// How many of jaxlib's imports lead here.
int64_t redirected_imports();

}  // namespace jaxgrad::cpu
