# The planners and CPU kernels in a program of their own, for sanitizers and for cross-compiling.
cmake_minimum_required(VERSION 3.24)
project(jaxgrad_fuzz LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_subdirectory(../../xla_ffi xla_ffi)
add_executable(fuzz fuzz.cc)
target_link_libraries(fuzz PRIVATE jaxgrad_cpu)

# Instrumented code takes the optimiser many minutes.
foreach(isa baseline avx2 avx512)
  if(TARGET jaxgrad_cpu_${isa} AND CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    target_compile_options(jaxgrad_cpu_${isa} PRIVATE -Og)
  endif()
endforeach()
