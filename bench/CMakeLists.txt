# xfer-bench's flags, with which `xfer check` checks a file's cases too.
find_package(CLI11 REQUIRED)
add_library(xfer_bench_options STATIC command/flags.cc command/nccl_flags.cc command/options.cc)
target_include_directories(xfer_bench_options PUBLIC .)
target_link_libraries(xfer_bench_options PUBLIC xfer xfer_internal PRIVATE CLI11::CLI11)
# Not worth the time that optimizing CLI11 and the JSON library takes.
set_source_files_properties(command/flags.cc reports/json_report.cc PROPERTIES COMPILE_OPTIONS -O0)

# Times the library's schedules on a simulated cluster.
add_library(xfer_scaling STATIC EXCLUDE_FROM_ALL scaling/simulated_plan.cc scaling/simulation.cc)
target_include_directories(xfer_scaling PUBLIC .)
target_link_libraries(xfer_scaling PUBLIC xfer_internal)

if(BUILD_TESTING)
  add_executable(xfer-bench-device device/kernels.cc device/main.cc device/transfers.cc
                                   device/two_ranks.cc)
  target_link_libraries(xfer-bench-device PRIVATE xfer xfer_internal)
  set_target_properties(xfer-bench-device PROPERTIES UNITY_BUILD OFF)
  if(TARGET xfer_cuda)
    target_sources(xfer-bench-device PRIVATE device/streams/gpu.cc device/streams/nccl_baseline.cc
                                             device/streams/operands.cc device/streams/streams.cc)
    target_include_directories(xfer-bench-device SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
    target_compile_definitions(xfer-bench-device PRIVATE XFER_HAS_CUDA)
    target_link_libraries(xfer-bench-device PRIVATE xfer_reference ${CMAKE_DL_LIBS})
  endif()
endif()

if(NOT XFER_BUILD_BENCH)
  return()
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(nlohmann_json REQUIRED)

add_executable(xfer-bench-codecs micro/codecs.cc)
target_link_libraries(xfer-bench-codecs PRIVATE xfer xfer_internal)

add_executable(xfer-bench-scaling scaling/main.cc)
target_link_libraries(xfer-bench-scaling PRIVATE xfer_scaling nlohmann_json::nlohmann_json)
set_source_files_properties(scaling/main.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(xfer-bench-start micro/start.cc)
target_link_libraries(xfer-bench-start PRIVATE xfer xfer_internal)

add_executable(xfer-bench-tracing micro/tracing.cc)
target_link_libraries(xfer-bench-tracing PRIVATE xfer fmt::fmt)

add_library(xfer_bench_objects OBJECT
  command/job.cc
  command/main.cc
  command/measure.cc
  command/run_plan.cc
  command/sweep.cc
  peers/mpi_baseline.cc
  reports/json_report.cc
  reports/result.cc
  reports/table.cc
  workloads/expert_workload.cc
  workloads/layout.cc
  workloads/lossy_data.cc
  workloads/one_sided.cc
  workloads/random_data.cc
  workloads/bench_buffer.cc
  workloads/store_loads.cc
  workloads/transfers.cc
  workloads/workload.cc)
# xfer_internal gives the names of things, and the kernels with which MPI's side dequantizes.
target_link_libraries(xfer_bench_objects
  PUBLIC xfer_bench_options xfer_internal xfer_reference PRIVATE nlohmann_json::nlohmann_json)

set(mpi_sources peers/mpi_call.cc peers/mpi_experts.cc command/mpi_job.cc)
add_executable(xfer-bench ${mpi_sources})
target_link_libraries(xfer-bench PRIVATE xfer_bench_objects MPI::MPI_CXX)

set(XFER_OTHER_MPIS "" CACHE STRING "Prefixes. The one at .../NAME gets a target xfer-bench-NAME")
foreach(prefix IN LISTS XFER_OTHER_MPIS)
  cmake_path(GET prefix FILENAME name)
  add_executable(xfer-bench-${name} EXCLUDE_FROM_ALL ${mpi_sources})
  set_target_properties(xfer-bench-${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(xfer-bench-${name} SYSTEM PRIVATE ${prefix}/include)
  target_link_libraries(xfer-bench-${name} PRIVATE xfer_bench_objects ${prefix}/lib/libmpi.so)
endforeach()
