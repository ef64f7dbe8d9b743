find_package(GTest REQUIRED)
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

set(time_limit 300)
if(XFER_SANITIZE)
  set(time_limit 900)
endif()
# The tests' own code is not worth optimizing; the library and the reference are.
add_compile_options(-O0)
# Some tests use the names of xfer::impl and others the same names of xfer, so they cannot share a
# source. They share a precompiled header instead.
set(CMAKE_UNITY_BUILD OFF)

add_library(test_support STATIC
  support/arrays.cc support/fork.cc support/hosts.cc support/quantizer.cc support/ranks.cc
  support/sockets.cc)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC xfer_reference fmt::fmt GTest::gmock GTest::gtest)
set_source_files_properties(support/arrays.cc support/quantizer.cc PROPERTIES COMPILE_OPTIONS -O1)

add_library(test_main OBJECT support/main.cc)
target_link_libraries(test_main PUBLIC test_support xfer xfer_internal)
target_compile_definitions(test_main PUBLIC XFER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_precompile_headers(test_main PRIVATE <gmock/gmock.h> <fmt/format.h> <fmt/ranges.h>
  <google/protobuf/generated_message_util.h> <google/protobuf/map_field_lite.h>
  <filesystem> <fstream> <future> <random> <ranges> <thread>)

# add_gtest(NAME source...) makes the program NAME_tests. Its tests get the label NAME, beside those
# that their sources give them.
function(add_gtest name)
  set(program ${name}_tests)
  add_executable(${program} ${ARGN})
  target_link_libraries(${program} PRIVATE test_main)
  target_precompile_headers(${program} REUSE_FROM test_main)
  target_compile_options(${program} PRIVATE -fPIC)  # As the header was compiled.
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${program}.cmake)
  file(GENERATE OUTPUT ${script} CONTENT "include([[${CMAKE_CURRENT_SOURCE_DIR}/discover.cmake]])
discover_tests([[$<TARGET_FILE:${program}>]] ${time_limit} ${name}
               [[$<TARGET_PROPERTY:${program},DEVICE_TYPES>]])\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

# add_program_test(NAME [LABELS label...] [TIMEOUT seconds] [IN folder] COMMAND word...)
function(add_program_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "TIMEOUT;IN" "LABELS;COMMAND")
  if(NOT test_TIMEOUT)
    set(test_TIMEOUT ${time_limit})
  endif()
  set(slots 4)  # See discover.cmake.
  if(waits IN_LIST test_LABELS)
    set(slots 1)
  endif()
  add_test(NAME ${name} COMMAND ${test_COMMAND} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/${test_IN})
  # The cost makes these long tests start first.
  set_tests_properties(${name} PROPERTIES
    LABELS "${test_LABELS}" TIMEOUT ${test_TIMEOUT} PROCESSORS ${slots} COST ${test_TIMEOUT}
    ENVIRONMENT "BUILD_DIR=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endfunction()

# add_command_test(NAME [label...]) runs commands/NAME_test.py, which needs no Python packages.
function(add_command_test name)
  add_program_test(commands.${name} LABELS commands ${ARGN} IN tests/commands
    COMMAND Python3::Interpreter -B -m unittest -v ${name}_test)
endfunction()

# add_pytest(NAME [LABELS label...] [TIMEOUT seconds] COMMAND argument of pytest...)
# TEST_PYTHON names an interpreter of the same version with another PyTorch.
function(add_pytest name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" TIMEOUT "LABELS;COMMAND")
  add_program_test(pytest.${name} LABELS python ${test_LABELS} TIMEOUT ${test_TIMEOUT}
    COMMAND sh -c [[exec "${TEST_PYTHON:-$0}" -B -m pytest -q "$@"]] ${Python_EXECUTABLE}
            ${test_COMMAND})
endfunction()

# The parts, each by itself.
add_gtest(unit
  bootstrap/bootstrap_group_test.cc
  bootstrap/key_exchange_test.cc
  bootstrap/rendezvous_test.cc
  collectives/scaling_test.cc
  collectives/schedule_test.cc
  config/job_file_test.cc
  config/rank_table_test.cc
  core/compute_pool_test.cc
  core/limits_test.cc
  core/settings_test.cc
  core/text_test.cc
  device/executor_test.cc
  membership/activity_test.cc
  memory/range_allocator_test.cc
  net/auth_handshake_test.cc
  net/sockets_test.cc
  profile/alignment_test.cc
  profile/reading_test.cc
  transport/copy_tuner_test.cc
  transport/fabric_test.cc
  transport/nic_affinity_test.cc
  transport/replay_buffer_test.cc
  transport/shm_test.cc)
target_link_libraries(unit_tests PRIVATE xfer_profile xfer_scaling)

# Apart, so that scripts/checks/cross builds no more than it runs.
add_gtest(kernel quant/encode_test.cc quant/kernels_test.cc quant/reference_test.cc)

# The shared library through its public interface, on real processes.
add_gtest(api
  api/arguments_test.cc
  api/containers_test.cc
  api/fork_test.cc
  api/host_process_test.cc
  api/init_methods_test.cc
  api/interrupt_test.cc
  api/job_names_test.cc
  api/memory_test.cc
  api/quantize_test.cc
  api/sized_structs_test.cc
  api/posted_collectives_test.cc
  api/posted_transfers_test.cc
  api/sharing_test.cc
  api/start_up_test.cc
  api/status_test.cc
  api/streams_test.cc
  api/tokens_test.cc
  collectives/all_reduce_test.cc
  collectives/compressed_test.cc
  collectives/counters_test.cc
  collectives/failures_test.cc
  collectives/hosts_test.cc
  collectives/limits_test.cc
  collectives/point_to_point_test.cc
  collectives/quant_test.cc
  collectives/small_calls_test.cc
  collectives/uneven_test.cc
  comm/groups_test.cc
  comm/recovery_test.cc
  device/async_failures_test.cc
  device/async_streams_test.cc
  device/cuda_graphs_test.cc
  device/cuda_streams_test.cc
  device/program_stream.cc
  experts/calls_test.cc
  experts/mixture.cc
  experts/results_test.cc
  membership/heartbeat_test.cc
  membership/quorum_test.cc
  trace/trace_test.cc
  transport/bad_peer_test.cc
  transport/cma_test.cc
  transport/conformance_test.cc
  transport/descriptors_test.cc
  transport/encryption_test.cc
  transport/healing_test.cc
  transport/network_test.cc
  transport/rdma_test.cc
  transport/shm_connection_test.cc
  transport/tcp_connection_test.cc
  transport/peer_access_test.cc)

set_source_files_properties(experts/mixture.cc PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
target_compile_definitions(api_tests PRIVATE XFER_COMMAND="$<TARGET_FILE:xfer_command>")
add_dependencies(api_tests xfer_command)

# One-sided access and the store.
add_gtest(access
  store/catalog_test.cc
  store/failures_test.cc
  store/journal_test.cc
  store/outages_test.cc
  store/replication_test.cc
  store/scale_test.cc
  store/store_test.cc
  tensor/failures_test.cc
  tensor/operations_test.cc
  tensor/peers.cc
  tensor/plan_test.cc
  tensor/rdma_test.cc
  tensor/target_test.cc
  tensor/transfers_test.cc)
target_compile_definitions(access_tests PRIVATE XFER_COMMAND="$<TARGET_FILE:xfer_command>")
add_dependencies(access_tests xfer_command)

# The real engine and the real agreement, on a virtual clock.
add_gtest(simulator
  simulator/agreement_test.cc
  simulator/calls_test.cc
  simulator/control_network.cc
  simulator/exercise.cc
  simulator/mirror.cc
  simulator/partitions_test.cc
  simulator/pipe.cc
  simulator/scheduler.cc
  simulator/simulated_job.cc
  simulator/store_calls.cc
  simulator/store_network.cc
  simulator/store_test.cc)
target_compile_options(simulator_tests PRIVATE -O1)
set_target_properties(simulator_tests PROPERTIES DISABLE_PRECOMPILE_HEADERS ON UNITY_BUILD ON)

include(device/tests.cmake)

foreach(target access config table trace wire)
  add_library(${target}_target OBJECT fuzz/${target}_target.cc)
  target_include_directories(${target}_target PUBLIC .)
  target_compile_definitions(${target}_target PRIVATE XFER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${target}_target PUBLIC xfer_profile)
  add_executable(${target}_replay fuzz/replay.cc)
  target_link_libraries(${target}_replay PRIVATE ${target}_target)
  add_program_test(fuzz.${target} LABELS fuzz COMMAND ${target}_replay)
  if(XFER_SANITIZE MATCHES fuzzer)
    add_executable(${target}_fuzzer)
    target_link_libraries(${target}_fuzzer PRIVATE ${target}_target -fsanitize=fuzzer)
  endif()
endforeach()

add_executable(chaos_worker chaos/worker.cc)
target_link_libraries(chaos_worker PRIVATE xfer fmt::fmt)
target_compile_options(chaos_worker PRIVATE -O2)

add_executable(store_chaos_worker chaos/store_worker.cc)
target_link_libraries(store_chaos_worker PRIVATE xfer fmt::fmt)

# Makes xfer return one wrong bit, to show that the benchmark notices.
add_library(wrong_result MODULE commands/wrong_result.cc)
target_link_libraries(wrong_result PRIVATE xfer ${CMAKE_DL_LIBS})

# Shows the calls that the benchmark makes, and delays ranks.
add_library(watched_calls MODULE commands/watched_calls.cc)
target_link_libraries(watched_calls PRIVATE xfer ${CMAKE_DL_LIBS})

foreach(name project command model compare compare_ranks trace_files vendors analyze verdict
             job_traces links_and_steps merge)
  add_command_test(${name})
endforeach()
if(TARGET xfer_cuda)
  add_command_test(bundle)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDA_INCLUDE_DIR})
  if(NCCL_INCLUDE_DIR)
    add_library(fake_nccl MODULE commands/fake_nccl.cc)
    target_include_directories(fake_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
    target_link_libraries(fake_nccl PRIVATE xfer)
    set_target_properties(fake_nccl PROPERTIES CXX_VISIBILITY_PRESET default
      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  endif()
endif()
add_command_test(chaos)
add_command_test(store_chaos)
add_program_test(long_chaos.collectives LABELS slow TIMEOUT 1800 IN tests/commands
  COMMAND Python3::Interpreter -B -m unittest -v long_chaos_test.Collectives)
add_program_test(long_chaos.healing LABELS slow TIMEOUT 1800 IN tests/commands
  COMMAND Python3::Interpreter -B -m unittest -v long_chaos_test.Healing)
add_program_test(long_chaos.store LABELS slow TIMEOUT 1800 IN tests/commands
  COMMAND Python3::Interpreter -B -m unittest -v long_chaos_test.Store)

if(XFER_BUILD_BENCH)
  # Compiled here for the linter's sake. The package test builds them as a user would.
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  add_library(examples OBJECT ../examples/device_stream.cc ../examples/quant_all_reduce.c
                              ../examples/recovery.cc)
  target_link_libraries(examples PRIVATE xfer MPI::MPI_CXX)

  add_executable(conformance collectives/conformance.cc)
  target_link_libraries(conformance PRIVATE test_support xfer MPI::MPI_CXX)

  add_command_test(bench)
  add_command_test(bench_flags)
  add_command_test(rank_table)
  add_command_test(conformance slow)
  add_command_test(cluster)
  if(NOT XFER_SANITIZE)
    add_command_test(package)
  endif()
endif()

if(XFER_BUILD_PYTHON)
  foreach(part arrays access life interface)
    add_pytest(${part} COMMAND tests/python/${part})
  endforeach()
  add_pytest(training LABELS torch COMMAND tests/python/training)
  add_pytest(profiles LABELS torch COMMAND tests/python/profiles)
  # Each of these has many jobs that import torch, and each job has a limit of its own.
  add_pytest(torch LABELS torch TIMEOUT 900 COMMAND tests/python/torch)
  add_pytest(examples LABELS slow TIMEOUT 900 COMMAND tests/python/examples)
  add_pytest(frameworks TIMEOUT 900 COMMAND tests/python/frameworks)
  add_pytest(serving COMMAND tests/python/serving)
  add_pytest(peers LABELS slow TIMEOUT 3600 COMMAND tests/python/peers)
  add_pytest(suites LABELS slow TIMEOUT 3600 COMMAND tests/python/suites)
  add_pytest(docs TIMEOUT 900 COMMAND tests/python/docs)
  # With a cold cache it compiles the library once more.
  add_pytest(packages LABELS slow TIMEOUT 1800 COMMAND tests/python/packages)
endif()
if(XFER_BUILD_PYTHON AND TARGET stand_in)
  # The tests of CUDA tensors, with PyTorch on the stand-in for the driver.
  add_library(cuda_imitation SHARED python/cuda/imitation/runtime.cc)
  target_link_libraries(cuda_imitation PRIVATE stand_in ${CMAKE_DL_LIBS})
  set_target_properties(cuda_imitation PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/cuda_imitation)
  add_pytest(cuda_imitation LABELS torch COMMAND tests/python/cuda)
  set_property(TEST pytest.cuda_imitation APPEND
               PROPERTY ENVIRONMENT CUDA_IMITATION=$<TARGET_FILE:cuda_imitation>)
endif()
