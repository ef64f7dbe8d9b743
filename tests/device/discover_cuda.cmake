# Part of discover.cmake: the runs of a test with XFER_DEVICE_TYPE=cuda. They use the machine's own
# driver if it has one, and otherwise the stand-in. Those labelled slow are scripts/test-all's.

# Of the tests labelled for a GPU, these take too long for CI.
set(cuda_long "OnEverySimdLevel|/fabric$")
# These use device memory, but have no label for a GPU.
set(cuda_others AllReduce Cma Compressed Compression Conformance Departure Experts Hosts QuantAllReduce
  QuantCollectives SendRecv SmallCalls Streams Transfers)
list(JOIN cuda_others "|" cuda_others)
# These hold streams, and set the stand-in's switches themselves. CI runs them all.
set(cuda_holding "^([A-Za-z]+/)?(AsyncStream|CudaStream|CudaGraph)")

# Other machines, as the stand-in's switches. stand_in/stand_in.h describes them.
set(cuda_machines old_driver no_virtual_memory no_peer_access slow_streams)
set(cuda_old_driver STAND_IN_OLD_DRIVER=1)
set(cuda_no_virtual_memory STAND_IN_NO_VIRTUAL_MEMORY=1)
set(cuda_no_peer_access STAND_IN_NO_PEER_ACCESS=1)
set(cuda_slow_streams STAND_IN_DELAY_US=100 STAND_IN_WAITS_BLOCK_CALLS=1 STAND_IN_GRANTS_WAIT=1
  CUDA_DEVICE_MAX_CONNECTIONS=1)
# Without virtual memory, the library's buffers have no handles.
set(cuda_impossible "^no_virtual_memory\\..*OpenedByHandle")

function(add_cuda_tests name labels)
  set(environment XFER_DEVICE_TYPE=cuda)
  set(machines "")
  if(NOT EXISTS /dev/nvidiactl AND NOT EXISTS /dev/dxg)  # The second is WSL's.
    cmake_path(GET program PARENT_PATH folder)
    string(JOIN : path ${folder}/../tests/stand_in $ENV{LD_LIBRARY_PATH})
    list(APPEND environment LD_LIBRARY_PATH=${path})
    set(machines ${cuda_machines})
  endif()
  list(APPEND labels cuda)

  if(name MATCHES "${cuda_holding}")
    add_labelled_test(cuda. ${name} "${labels}" "${environment}")
  elseif(NOT "any_device" IN_LIST labels AND NOT "also_on_gpu" IN_LIST labels)
    if(name MATCHES "^([A-Za-z]+/)?(${cuda_others})\\.")
      add_labelled_test(cuda. ${name} "${labels};slow" "${environment}")
    endif()
  elseif(name MATCHES "${cuda_long}")
    add_labelled_test(cuda. ${name} "${labels};slow" "${environment}")
  else()
    add_labelled_test(cuda. ${name} "${labels}" "${environment}")
    foreach(machine IN LISTS machines)
      if(NOT "${machine}.${name}" MATCHES "${cuda_impossible}")
        add_labelled_test(cuda.${machine}. ${name} "${labels};slow"
                          "${environment};${cuda_${machine}}")
      endif()
    endforeach()
  endif()
endfunction()
