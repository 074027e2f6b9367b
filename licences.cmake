# Copies the licences of what the modules link into the wheel, from the packages that were linked.
# NOTICE lists them.
set(licences "${SKBUILD_METADATA_DIR}/licenses")

file(GLOB_RECURSE texts "${nanobind_DIR}/../../nanobind-*.dist-info/LICENSE")
install(FILES ${texts} DESTINATION "${licences}/nanobind")

# nanobind's package has this one only as the first comment of a header.
file(READ "${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h" header LIMIT 4096)
string(FIND "${header}" "*/" end)
string(SUBSTRING "${header}" 0 ${end} comment)
string(REGEX REPLACE "(^/\\*\\*|\n \\*) ?" "\n" text "${comment}")
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/robin_map/LICENSE" "${text}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/robin_map/LICENSE" DESTINATION "${licences}/robin_map")

if(JAXGRAD_BUILD_CUDA)
  # Where NVIDIA's installer, its wheels and its Debian packages put it.
  set(root "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}")
  set(wheel "nvidia_cuda_runtime-*.dist-info/licenses/License.txt")
  file(GLOB texts "${root}/EULA.txt" "${root}/../../${wheel}" "${root}/*/${wheel}"
       "/usr/share/doc/cuda-cudart-dev-*/copyright")
  install(FILES ${texts} DESTINATION "${licences}/cuda")
endif()
