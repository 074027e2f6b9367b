# Sets `instruction_sets`, those that the CPU kernels are built for, and `flags_<name>` for each.
# The environment's JAXGRAD_CPU_BUILDS chooses them: "all", the default, "native" for the best that
# this processor has, or the name of one.
string(TOLOWER "$ENV{JAXGRAD_CPU_BUILDS}" wanted)
string(STRIP "${wanted}" wanted)

set(instruction_sets baseline)
set(native baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  include(CheckCXXCompilerFlag)
  # Skylake processors run a loop much slower if one of its jumps crosses 32 bytes.
  set(align_jumps -Wa,-mbranches-within-32B-boundaries)
  check_cxx_compiler_flag(${align_jumps} JAXGRAD_CAN_ALIGN_JUMPS)
  if(NOT JAXGRAD_CAN_ALIGN_JUMPS)
    unset(align_jumps)
  endif()
  list(APPEND instruction_sets avx2 avx512)
  set(flags_baseline -march=x86-64-v2 -O1)
  set(flags_avx2 -march=x86-64-v3 ${align_jumps})
  set(flags_avx512 -march=x86-64-v4 ${align_jumps})
  if(wanted STREQUAL "native")
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null
                    OUTPUT_VARIABLE macros COMMAND_ERROR_IS_FATAL ANY)
    if(macros MATCHES "__AVX512VL__")
      set(native avx512)
    elseif(macros MATCHES "__AVX2__")
      set(native avx2)
    endif()
  endif()
endif()

if(wanted STREQUAL "native")
  set(instruction_sets ${native})
elseif(wanted IN_LIST instruction_sets)
  set(instruction_sets ${wanted})
elseif(NOT wanted MATCHES "^(all)?$")
  list(JOIN instruction_sets ", " names)
  message(FATAL_ERROR "JAXGRAD_CPU_BUILDS must be all, native or one of ${names}, got ${wanted}")
endif()
