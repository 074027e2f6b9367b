# The kernels and their launchers, which nvcc and the host emulator both compile. Slowest first.
set(JAXGRAD_CUDA_SOURCES
  pool_tiles.cu sum_vectors.cu segment_sum.cu sum_tiles.cu hermitian.cu multiply.cu
  pool_windows.cu copy.cu ragged_expand.cu sum_parts.cu offsets.cu stream.cu
  pool_tiling.cu pool.cu sum.cu backend.cu)
list(TRANSFORM JAXGRAD_CUDA_SOURCES PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
