# Each module is built if its toolkit is found. None links a runtime: they load theirs on first use.
if(XFER_SANITIZE)
  return()  # The runtimes do not run under the sanitizers.
endif()
option(XFER_BUILD_OPENCL "Build the OpenCL module if its headers are found" ON)
option(XFER_BUILD_CUDA "Build the CUDA module if nvcc is found" ON)
set(XFER_CUDA_ARCHITECTURES "80;90" CACHE STRING
    "The GPUs that get machine code. The driver compiles the kernels for later ones.")

set(kernel_sources parameters dialect words floats codes rotation reduce encode tensor_scale
  rows experts calls)
list(TRANSFORM kernel_sources REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/device/kernels/\\0.h")

add_library(xfer_module_core STATIC ../../core/error.cc ../../core/os/mapping.cc ../../core/text.cc)
target_include_directories(xfer_module_core PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_include_directories(xfer_module_core SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
target_link_libraries(xfer_module_core PUBLIC fmt::fmt ${CMAKE_DL_LIBS})

# Makes OBJECT.o, in which SYMBOL is the given files, one after another and with a closing zero.
function(embed object symbol)
  list(TRANSFORM ARGN REPLACE ".+" ".incbin \"\\0\"" OUTPUT_VARIABLE contents)
  list(JOIN contents "\n" contents)
  configure_file(embedded.s.in ${object}.s @ONLY)
  add_custom_command(OUTPUT ${object}.o COMMAND ${CMAKE_C_COMPILER} -c ${object}.s -o ${object}.o
    DEPENDS ${ARGN} ${CMAKE_CURRENT_BINARY_DIR}/${object}.s)
endfunction()

# The files after EMBED become xfer_kernels.
function(add_device_module name)
  cmake_parse_arguments(PARSE_ARGV 1 module "" INCLUDE "SOURCES;EMBED")
  embed(${name}_kernels xfer_kernels ${module_EMBED})

  add_library(xfer_${name} MODULE ${module_SOURCES} ${name}_kernels.o)
  target_include_directories(xfer_${name} SYSTEM PRIVATE ${module_INCLUDE})
  target_link_libraries(xfer_${name} PRIVATE xfer_module_core)
  target_link_options(xfer_${name} PRIVATE LINKER:--no-undefined)
  set_target_properties(xfer_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name} INSTALL_RPATH ""
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/xfer-modules)
  install(TARGETS xfer_${name} DESTINATION ${CMAKE_INSTALL_LIBDIR}/xfer-modules)
  install(TARGETS xfer_${name} DESTINATION xfer/lib/xfer-modules COMPONENT wheel EXCLUDE_FROM_ALL)
endfunction()

find_path(OPENCL_INCLUDE_DIR CL/cl.h)
if(XFER_BUILD_OPENCL AND OPENCL_INCLUDE_DIR)
  add_device_module(opencl INCLUDE ${OPENCL_INCLUDE_DIR} EMBED ${kernel_sources}
    SOURCES opencl/api.cc opencl/devices.cc opencl/driver.cc opencl/program_queue.cc
            opencl/programs.cc)
endif()

find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NVCC)
  cmake_path(GET NVCC PARENT_PATH nvcc_folder)
  find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${nvcc_folder}/../include)
endif()
if(XFER_BUILD_CUDA AND NVCC AND NOT XFER_NVCC_WORKS)
  # An nvcc that is too old, or refuses the host's compiler, must not fail the whole build.
  execute_process(COMMAND ${NVCC} --fatbin -std=c++20 -arch=sm_80 -x cu /dev/null
                          -o ${CMAKE_CURRENT_BINARY_DIR}/probe.fatbin
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE why)
  if(failed)
    message(WARNING "The CUDA module is left out, since ${NVCC} cannot compile C++20: ${why}")
  else()
    set(XFER_NVCC_WORKS ON CACHE INTERNAL "")
  endif()
endif()
if(XFER_BUILD_CUDA AND XFER_NVCC_WORKS AND CUDA_INCLUDE_DIR)
  list(TRANSFORM XFER_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE codes)
  list(JOIN codes "," codes)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  # Registers that spill to memory would cost the kernels their one pass over it.
  set(checks --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage)
  if(XFER_WERROR)
    list(APPEND checks --Werror=all-warnings)
  endif()
  add_custom_command(OUTPUT ${fatbin}
    COMMAND ${NVCC} --fatbin -std=c++20 --fmad=false ${checks} -I${PROJECT_SOURCE_DIR}/src
            "--generate-code=arch=compute_80,code=[compute_80,${codes}]"
            ${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.cu -o ${fatbin}
    DEPENDS cuda/kernels.cu ${kernel_sources} VERBATIM)
  # For a driver that is older than this nvcc. But for a hint, the kernels' PTX needs nothing that CUDA
  # 12.0 lacks. So it gets that release's version, and the assembler checks it.
  set(ptx ${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx)
  add_custom_command(OUTPUT ${ptx}
    COMMAND ${NVCC} --ptx -std=c++20 --fmad=false -arch=compute_80 -I${PROJECT_SOURCE_DIR}/src
            ${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.cu -o ${ptx}
    COMMAND sed -i -e "s/^\\.version .*/.version 8.0/" -e "/\\.pragma .used_bytes_mask/d" ${ptx}
    COMMAND ${NVCC} --cubin -arch=sm_80 --ptxas-options=-O0 ${ptx} -o ${ptx}.cubin
    DEPENDS cuda/kernels.cu ${kernel_sources} VERBATIM)
  embed(cuda_portable_kernels xfer_portable_kernels ${ptx})
  add_device_module(cuda INCLUDE ${CUDA_INCLUDE_DIR} EMBED ${fatbin}
    SOURCES cuda/api.cc cuda/driver.cc cuda/gpu_state.cc cuda/memory.cc cuda/streams.cc
            cuda_portable_kernels.o)
endif()
