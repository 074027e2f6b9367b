# The planners and the CPU kernels. They need neither Python nor XLA.
find_package(Threads REQUIRED)

file(GLOB planners CONFIGURE_DEPENDS plan/*.cc)
# The kernels are compiled for each instruction set, and the runtime once, but for its entry points.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS cpu/*.cc)
list(FILTER kernels EXCLUDE REGEX "/cpu/runtime/[a-z_]+\\.cc$")
file(GLOB runtime CONFIGURE_DEPENDS cpu/runtime/*.cc)
list(FILTER runtime EXCLUDE REGEX "/kernels\\.cc$")

add_library(jaxgrad_plan STATIC ${planners})
target_include_directories(jaxgrad_plan PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/..")
# On Arm, GCC notes a change of ABI in 10.1 at every function that returns a pair of vectors.
target_compile_options(jaxgrad_plan PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi>")
target_precompile_headers(jaxgrad_plan PRIVATE plan/plans.h)

add_library(jaxgrad_cpu INTERFACE)
target_link_libraries(jaxgrad_cpu INTERFACE jaxgrad_plan Threads::Threads)

# Of an inline function that several objects define, the linker keeps the first. So objects are
# linked from the plainest instruction set up, and nothing is handed code newer than its own.
function(jaxgrad_add_cpu_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE jaxgrad_plan)
  # CMake counts a precompiled header among the objects.
  target_link_libraries(jaxgrad_cpu INTERFACE "$<FILTER:$<TARGET_OBJECTS:${name}>,EXCLUDE,ch$>")
  target_link_libraries(jaxgrad_cpu INTERFACE ${name})
endfunction()

jaxgrad_add_cpu_objects(jaxgrad_cpu_common ${runtime})

include(instruction_sets.cmake)
foreach(isa IN LISTS instruction_sets)
  jaxgrad_add_cpu_objects(jaxgrad_cpu_${isa} ${kernels} cpu/runtime/kernels.cc)
  target_compile_definitions(jaxgrad_cpu_${isa} PRIVATE JAXGRAD_ISA=${isa})
  # The kernels are vectorised by hand. The compiler's own attempts only slow their bookkeeping.
  target_compile_options(jaxgrad_cpu_${isa} PRIVATE -O2 -fno-tree-vectorize -fno-tree-slp-vectorize
                                                    ${flags_${isa}})
  # Every kernel includes these, which take longer to parse than many take to compile.
  target_precompile_headers(jaxgrad_cpu_${isa} PRIVATE cpu/runtime/kernels.h cpu/simd/vector.h)
  string(TOUPPER ${isa} name)
  set_property(SOURCE cpu/runtime/backend.cc APPEND PROPERTY COMPILE_DEFINITIONS JAXGRAD_HAS_${name})
endforeach()
