# The oracle of the benchmark and of the tests. It takes nothing from the library but its enums.
add_library(xfer_reference STATIC reference.cc)
target_include_directories(xfer_reference PUBLIC . ${PROJECT_SOURCE_DIR}/include)

if(NOT XFER_BUILD_BENCH)
  return()
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(xfer-bench
  flags.cc
  job.cc
  json_report.cc
  layout.cc
  main.cc
  measure.cc
  mpi_call.cc
  mpi_peer.cc
  options.cc
  random_data.cc
  result.cc
  storage.cc
  table.cc
  workload.cc)
# xfer_internal gives the names of things, and the kernels with which MPI's side dequantizes.
target_link_libraries(xfer-bench PRIVATE
  xfer xfer_internal xfer_reference MPI::MPI_CXX CLI11::CLI11 nlohmann_json::nlohmann_json)
# Not worth the time that optimizing CLI11 and the JSON library takes.
set_source_files_properties(flags.cc json_report.cc PROPERTIES COMPILE_OPTIONS -O0)
