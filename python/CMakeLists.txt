find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NB_DOMAIN xfer
  native/calling.cc
  native/collectives.cc
  native/local_calls.cc
  native/communicator.cc
  native/experts.cc
  native/module.cc
  native/posted_call.cc
  native/store.cc
  native/stream_timeouts.cc
  native/streams.cc
  native/tensors.cc
  native/torch_all_reduce.cc)
target_link_libraries(_native PRIVATE xfer ${CMAKE_DL_LIBS})
get_target_property(runtime _native LINK_LIBRARIES)
list(FILTER runtime INCLUDE REGEX ^nanobind)
target_compile_options(${runtime} PRIVATE -w)

# What a wheel has beside the Python sources. It holds no links, so the library goes in once, under
# the name by which it is loaded.
set(in_wheel COMPONENT wheel EXCLUDE_FROM_ALL)
install(FILES $<TARGET_FILE:xfer> DESTINATION xfer/lib RENAME $<TARGET_SONAME_FILE_NAME:xfer>
        ${in_wheel})
install(TARGETS _native DESTINATION xfer ${in_wheel})
install(TARGETS xfer_command DESTINATION xfer/bin ${in_wheel})
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)
set_property(TARGET xfer_command APPEND PROPERTY INSTALL_RPATH $ORIGIN/../lib)
if(SKBUILD)
  return()
endif()

# With this folder on PYTHONPATH, the package runs from its sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/xfer)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/xfer
     xfer/*.py* xfer/mooncake xfer/torch* xfer/vllm)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/xfer/${source} ${package}/${source} SYMBOLIC)
endforeach()

# vLLM finds plug-ins by their entry points alone, which only an installed package has.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/xfer_sources-0.dist-info/METADATA "Name: xfer-sources\nVersion: 0\n")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/xfer_sources-0.dist-info/entry_points.txt
     "[vllm.platform_plugins]\nxfer = xfer.vllm:platform_plugin\n")
