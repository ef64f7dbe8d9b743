find_package(hwy 1.0 REQUIRED)

set(kernel_sources
  kernels/copy.cc
  kernels/encode.cc
  kernels/reduce_in_type.cc
  kernels/reduce_to_float.cc
  kernels/reduce_ordinary.cc)
set(kernel_options -fno-tree-vectorize)  # See kernels/targets.h.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # Otherwise GCC builds each constant vector from an integer register, again at every use.
  list(APPEND kernel_options -mtune-ctrl=^inter_unit_moves_to_vec)
endif()
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS "${kernel_options}")

add_layer(quant SOURCES
  compression.cc
  format.cc
  kernels.cc
  row_jobs.cc
  slabs.cc
  splitting.cc
  ${kernel_sources}
  LIBRARIES hwy::hwy)
