add_library(xfer SHARED
  collectives.cc
  comm.cc
  config.cc
  endpoints.cc
  errors.cc
  experts.cc
  formats.cc
  groups.cc
  memory.cc
  names.cc
  quantize.cc
  recovery.cc
  requests.cc
  start_up.cc
  store.cc
  streams.cc
  tensors.cc
  transfers.cc)
add_library(xfer::xfer ALIAS xfer)
optimize_at_link_time(collectives.cc transfers.cc)
target_link_libraries(xfer PRIVATE xfer_internal)
target_include_directories(xfer INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(xfer PRIVATE XFER_VERSION_TEXT="${PROJECT_VERSION}")
# nodelete: the library has fork handlers and may have threads, so it cannot be unloaded.
target_link_options(xfer PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(xfer PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  INSTALL_RPATH ""
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
