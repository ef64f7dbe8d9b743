find_package(spdlog REQUIRED)
find_library(SODIUM_LIBRARY sodium REQUIRED)
# Headers alone, for the layers above.
find_path(BOOST_INCLUDE_DIR boost/asio.hpp REQUIRED)
find_path(RAPIDJSON_INCLUDE_DIR rapidjson/writer.h REQUIRED)

add_layer(core SOURCES
  clock_source.cc
  compute_pool.cc
  config.cc
  crypto.cc
  dtype.cc
  error.cc
  interrupt.cc
  log.cc
  settings.cc
  text.cc
  os/cgroups.cc
  os/cores.cc
  os/doorbell.cc
  os/file_descriptor.cc
  os/fork.cc
  os/free_memory.cc
  os/liveness_mutex.cc
  os/mapping.cc
  os/shared_file.cc
  os/thread.cc
  LIBRARIES spdlog::spdlog ${SODIUM_LIBRARY})
target_include_directories(xfer_core PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_include_directories(xfer_core SYSTEM PUBLIC ${BOOST_INCLUDE_DIR} ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(xfer_core PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)  # See optimize_at_link_time().
  target_link_options(xfer_core INTERFACE
    $<IF:$<STREQUAL:$<TARGET_PROPERTY:NAME>,xfer>,-flto=auto,-fno-lto>)
endif()
