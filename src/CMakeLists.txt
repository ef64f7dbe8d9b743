find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(hwy 1.0 REQUIRED)
find_package(Protobuf REQUIRED)
find_package(yaml-cpp REQUIRED)
# Headers alone: Asio needs no library, and libfabric is loaded on first use.
find_path(ASIO_INCLUDE_DIR boost/asio.hpp REQUIRED)
find_path(FABRIC_INCLUDE_DIR rdma/fabric.h REQUIRED)
find_library(SODIUM_LIBRARY sodium REQUIRED)

add_library(xfer_messages STATIC bootstrap/messages.proto)
protobuf_generate(TARGET xfer_messages)
target_include_directories(xfer_messages SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(xfer_messages PUBLIC protobuf::libprotobuf-lite)
target_compile_options(xfer_messages PRIVATE -w)

set(kernel_sources
  quant/reduce_to_float.cc quant/sum_ordinary.cc quant/reduce_in_type.cc quant/copy.cc
  quant/encode.cc)
# See quant/targets.h.
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS -fno-tree-vectorize)

# All of the library but its entry points. The tools and the unit tests link it too.
add_library(xfer_internal STATIC
  ${kernel_sources}
  core/config.cc
  core/descriptor.cc
  core/doorbell.cc
  core/dtype.cc
  core/error.cc
  core/fork.cc
  core/free_memory.cc
  core/interrupt.cc
  core/life_sign.cc
  core/log.cc
  core/mapping.cc
  core/settings.cc
  core/shared_file.cc
  core/text.cc
  core/thread.cc
  core/ticks.cc
  core/timekeeper.cc
  core/trace.cc
  core/trace_backlog.cc
  core/trace_file.cc
  quant/compression.cc
  quant/format.cc
  quant/kernels.cc
  quant/slabs.cc
  device/accelerator.cc
  device/device.cc
  device/emulated.cc
  device/host.cc
  device/launches.cc
  device/module_loader.cc
  device/pinned_pages.cc
  device/stream.cc
  device/strided.cc
  device/workspace.cc
  memory/blocks.cc
  memory/fork_witness.cc
  memory/heap.cc
  memory/range_allocator.cc
  memory/segment.cc
  bootstrap/acceptor.cc
  bootstrap/address.cc
  bootstrap/admission.cc
  bootstrap/applicant.cc
  bootstrap/config_file.cc
  bootstrap/connection.cc
  bootstrap/dialer.cc
  bootstrap/document.cc
  bootstrap/doors.cc
  bootstrap/entrance.cc
  bootstrap/event_loop.cc
  bootstrap/exchange.cc
  bootstrap/greeting.cc
  bootstrap/interfaces.cc
  bootstrap/job_file.cc
  bootstrap/job_name.cc
  bootstrap/key_exchange.cc
  bootstrap/launcher.cc
  bootstrap/lobby.cc
  bootstrap/meeting.cc
  bootstrap/meeting_point.cc
  bootstrap/rank_profile.cc
  bootstrap/rank_table.cc
  bootstrap/relay.cc
  bootstrap/rendezvous.cc
  bootstrap/root_info.cc
  bootstrap/saved_text.cc
  bootstrap/secrets.cc
  bootstrap/self_start.cc
  bootstrap/sockets.cc
  bootstrap/wire.cc
  transport/carrier.cc
  transport/channel.cc
  transport/fabric/endpoint.cc
  transport/fabric/fabric_stream.cc
  transport/fabric/library.cc
  transport/fabric/orphans.cc
  transport/fabric/providers.cc
  transport/network/control_link.cc
  transport/network/flooding.cc
  transport/network/liveness_page.cc
  transport/network/network_transport.cc
  transport/network/path.cc
  transport/network/site.cc
  transport/network/waker.cc
  transport/process_memory.cc
  transport/shm/handshake.cc
  transport/shm/local_socket.cc
  transport/shm/progress_thread.cc
  transport/shm/ring_stream.cc
  transport/shm/shm_transport.cc
  transport/staging_ring.cc
  transport/stall_detector.cc
  transport/tcp/tcp_stream.cc
  collectives/activity.cc
  collectives/algorithms/all_reduce.cc
  collectives/algorithms/compressed.cc
  collectives/algorithms/parted.cc
  collectives/algorithms/rooted.cc
  collectives/arguments.cc
  collectives/budget.cc
  collectives/call.cc
  collectives/clock_alignment.cc
  collectives/communicator.cc
  collectives/communicator_transfers.cc
  collectives/cost_model.cc
  collectives/engine.cc
  collectives/faults.cc
  collectives/gathering.cc
  collectives/groups.cc
  collectives/lane.cc
  collectives/method.cc
  collectives/plan.cc
  collectives/point_to_point.cc
  collectives/recovery/agreement.cc
  collectives/recovery/electorate.cc
  collectives/recovery/join.cc
  collectives/recovery/quorum.cc
  collectives/recovery/succession.cc
  collectives/recovery/successor.cc
  collectives/roster.cc
  collectives/signature.cc
  collectives/start_up.cc
  collectives/status_desk.cc
  collectives/status_report.cc
  collectives/topology.cc
  collectives/tracer.cc
  collectives/transfer.cc
  collectives/waiter.cc)
target_include_directories(xfer_internal PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_include_directories(xfer_internal SYSTEM PRIVATE ${ASIO_INCLUDE_DIR} ${FABRIC_INCLUDE_DIR})
target_link_libraries(xfer_internal
  PUBLIC xfer_messages fmt::fmt Threads::Threads
  PRIVATE spdlog::spdlog hwy::hwy yaml-cpp ${SODIUM_LIBRARY} ${CMAKE_DL_LIBS})
# Nothing in these is on the path of a call, and they take the longest to compile.
set_source_files_properties(bootstrap/connection.cc bootstrap/event_loop.cc PROPERTIES
  COMPILE_OPTIONS -O1 COMPILE_DEFINITIONS BOOST_ASIO_DISABLE_CO_AWAIT)

add_library(xfer SHARED
  api/collectives.cc
  api/comm.cc
  api/config.cc
  api/errors.cc
  api/formats.cc
  api/groups.cc
  api/memory.cc
  api/names.cc
  api/quantize.cc
  api/recovery.cc
  api/start_up.cc
  api/streams.cc
  api/transfers.cc)
add_library(xfer::xfer ALIAS xfer)
# A small call passes through all of these, and takes an eighth less if they are optimized as one.
# Other programs link the plain half of the objects, which is quicker.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT XFER_SANITIZE)
  set_source_files_properties(api/collectives.cc api/transfers.cc collectives/arguments.cc
    collectives/communicator.cc collectives/communicator_transfers.cc collectives/engine.cc
    collectives/lane.cc collectives/point_to_point.cc collectives/transfer.cc memory/heap.cc transport/channel.cc
    transport/staging_ring.cc PROPERTIES COMPILE_OPTIONS "-O3;-flto;-ffat-lto-objects")
  target_link_options(xfer_internal INTERFACE
    $<IF:$<STREQUAL:$<TARGET_PROPERTY:NAME>,xfer>,-flto=auto,-fno-lto>)
endif()
add_subdirectory(device/modules)
if(BUILD_TESTING)
  add_subdirectory(../bench/device ../bench/device)
endif()
add_subdirectory(tensor)
add_subdirectory(store)
add_subdirectory(profile)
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
