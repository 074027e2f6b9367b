cmake_minimum_required(VERSION 3.26)
project(jaxgrad LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "jaxgrad needs a C++20 compiler (GCC 11 or Clang 14, or newer) and found none. "
                      "Install one, for example with `apt install g++`, or name it in CXX.")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_subdirectory(xla_ffi)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to a folder inside an installed Python package, without importing the package.
function(jaxgrad_package_dir variable package folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${root}/${folder}" PARENT_SCOPE)
endfunction()

jaxgrad_package_dir(XLA_INCLUDE_DIR jaxlib include)
jaxgrad_package_dir(nanobind_DIR nanobind cmake)
find_package(nanobind CONFIG REQUIRED)

# Builds jaxgrad.<name> from one source file and a library of kernels.
function(jaxgrad_add_module name source kernels)
  nanobind_add_module(${name} NB_STATIC STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${source})
  target_include_directories(${name} SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
  target_link_libraries(${name} PRIVATE ${kernels})
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set(exports "${CMAKE_CURRENT_BINARY_DIR}/${name}.exports")
    file(CONFIGURE OUTPUT "${exports}" CONTENT "{ global: PyInit_${name}; local: *; };\n")
    target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}")
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION jaxgrad)
endfunction()

jaxgrad_add_module(_cpu xla_ffi/binding/cpu_module.cc jaxgrad_cpu)

include(cuda/detect.cmake)
if(JAXGRAD_BUILD_CUDA)
  enable_language(CUDA)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # So that the module loads where there is no driver.
  add_subdirectory(cuda)
  jaxgrad_add_module(_cuda xla_ffi/binding/cuda_module.cc jaxgrad_cuda)
endif()

include(licences.cmake)
