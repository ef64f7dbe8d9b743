find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(hwy 1.0 REQUIRED)

set(kernel_sources
  quant/reduce_to_float.cc quant/sum_ordinary.cc quant/reduce_in_type.cc quant/copy.cc)
# See quant/targets.h.
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS -fno-tree-vectorize)

# All of the library but its entry points. The tools and the unit tests link it too.
add_library(xfer_internal STATIC
  ${kernel_sources}
  core/descriptor.cc
  core/doorbell.cc
  core/dtype.cc
  core/error.cc
  core/fork.cc
  core/free_memory.cc
  core/log.cc
  core/mapping.cc
  core/settings.cc
  core/shared_file.cc
  core/text.cc
  core/thread.cc
  quant/format.cc
  quant/kernels.cc
  device/device.cc
  device/emulated.cc
  device/host.cc
  device/stream.cc
  memory/heap.cc
  memory/range_allocator.cc
  memory/segment.cc
  bootstrap/rank_profile.cc
  bootstrap/rendezvous.cc
  transport/channel.cc
  transport/progress_thread.cc
  transport/shm/handshake.cc
  transport/shm/local_socket.cc
  transport/shm/shm_transport.cc
  transport/staging_ring.cc
  collectives/algorithms.cc
  collectives/arguments.cc
  collectives/budget.cc
  collectives/call.cc
  collectives/communicator.cc
  collectives/engine.cc
  collectives/faults.cc
  collectives/groups.cc
  collectives/lane.cc
  collectives/notice.cc
  collectives/plan.cc
  collectives/point_to_point.cc
  collectives/signature.cc
  collectives/start_up.cc
  collectives/transfer.cc
  collectives/waiter.cc)
target_include_directories(xfer_internal PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(xfer_internal PUBLIC fmt::fmt Threads::Threads PRIVATE spdlog::spdlog hwy::hwy)

add_library(xfer SHARED
  api/collectives.cc
  api/comm.cc
  api/config.cc
  api/errors.cc
  api/formats.cc
  api/groups.cc
  api/memory.cc
  api/streams.cc
  api/transfers.cc)
add_library(xfer::xfer ALIAS xfer)
target_link_libraries(xfer PRIVATE xfer_internal)
target_include_directories(xfer INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_source_files_properties(api/errors.cc PROPERTIES
  COMPILE_DEFINITIONS XFER_VERSION_TEXT="${PROJECT_VERSION}")
# nodelete: the library has fork handlers and may have threads, so it cannot be unloaded.
target_link_options(xfer PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map LINKER:-z,nodelete)
set_target_properties(xfer PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  INSTALL_RPATH ""
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
