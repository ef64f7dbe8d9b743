# The tests of the device modules.
target_sources(unit_tests PRIVATE device/kernels_test.cc device/pinning_test.cc)
target_sources(api_tests PRIVATE device/memory_test.cc)

function(rerun_on type program filter)
  gtest_discover_tests(${program} TEST_PREFIX ${type}. TEST_FILTER ${filter}
    DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT ${time_limit} ENVIRONMENT XFER_DEVICE_TYPE=${type})
  add_dependencies(${program} xfer_${type})
endfunction()

function(rerun_suites_on_opencl)
  file(STRINGS device/suites.txt lines REGEX "^opencl ")
  foreach(line IN LISTS lines)
    separate_arguments(line)
    rerun_on(${line})
  endforeach()
endfunction()

function(add_module_test module)
  add_test(NAME commands.${module} COMMAND Python3::Interpreter -B -m unittest -v ${module}_test
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/commands)
  set_tests_properties(commands.${module} PROPERTIES TIMEOUT ${time_limit}
    ENVIRONMENT "BUILD_DIR=${PROJECT_BINARY_DIR};CUDA_INCLUDE_DIR=${CUDA_INCLUDE_DIR}")
endfunction()

if(TARGET xfer_opencl)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS device/suites.txt)
  # At the end of the folder, when all test programs are known.
  cmake_language(DEFER CALL rerun_suites_on_opencl)
  add_module_test(opencl)
  target_sources(api_tests PRIVATE device/opencl_queue_test.cc)
endif()

if(TARGET xfer_cuda)
  rerun_on(cuda unit_tests On/Executor.*/device:SameBits.*)
  add_module_test(cuda)

  target_sources(api_tests PRIVATE device/cuda_memory_test.cc)
  add_library(mock_cuda SHARED device/mock_cuda.cc)
  target_include_directories(mock_cuda SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
  target_link_libraries(mock_cuda PRIVATE xfer_module_core)
  set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/mock)

  find_library(FABRIC_LIBRARY fabric REQUIRED)
  add_library(mock_fabric SHARED device/mock_fabric.cc)
  target_compile_definitions(mock_fabric PRIVATE REAL_LIBRARY="${FABRIC_LIBRARY}")
  target_link_libraries(mock_fabric PRIVATE mock_cuda ${CMAKE_DL_LIBS})
  target_link_options(mock_fabric PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/device/mock_fabric.map)
  set_target_properties(mock_fabric PROPERTIES OUTPUT_NAME fabric SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/mock/fabric)
endif()
if(TARGET xfer_cuda AND XFER_BUILD_PYTHON)
  add_test(NAME pytest.cuda COMMAND ${Python_EXECUTABLE} -B -m pytest -q tests/python/cuda
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(pytest.cuda PROPERTIES
    TIMEOUT ${time_limit} SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in"
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
endif()
