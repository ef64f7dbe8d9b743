find_package(hwy 1.0 REQUIRED)

set(kernel_sources
  kernels/copy.cc
  kernels/encode.cc
  kernels/reduce_in_type.cc
  kernels/reduce_to_float.cc
  kernels/reduce_ordinary.cc)
# See kernels/targets.h.
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS -fno-tree-vectorize)

add_layer(quant SOURCES
  compression.cc
  format.cc
  kernels.cc
  slabs.cc
  splitting.cc
  ${kernel_sources}
  LIBRARIES hwy::hwy)
