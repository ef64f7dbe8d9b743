add_layer(device SOURCES
  device.cc
  stream.cc
  strided.cc
  emulated/emulated_device.cc
  emulated/emulated_stream.cc
  gpu/gpu_device.cc
  gpu/launches.cc
  gpu/module_loader.cc
  gpu/pinned_pages.cc
  gpu/row_launches.cc
  gpu/unused_cuda.cc
  gpu/workspace.cc
  host/host_device.cc)

add_subdirectory(modules)
