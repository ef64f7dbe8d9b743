# add_layer(NAME SOURCES file... [LIBRARIES library...])
#
# Makes the static library xfer_NAME from the current folder. It may use the layers that were added
# before it, and no others. If the folder has NAME.proto, that file's messages are part of the layer.
function(add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;LIBRARIES")
  get_property(below GLOBAL PROPERTY XFER_TOP_LAYER)
  set_property(GLOBAL PROPERTY XFER_TOP_LAYER xfer_${name})
  add_library(xfer_${name} STATIC ${layer_SOURCES})
  target_link_libraries(xfer_${name} PUBLIC ${below} PRIVATE ${layer_LIBRARIES})

  set(proto ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto)
  if(EXISTS ${proto})
    add_custom_command(OUTPUT ${name}.pb.cc ${name}.pb.h DEPENDS ${proto}
      COMMAND protobuf::protoc --cpp_out .. -I ${PROJECT_SOURCE_DIR}/src ${proto})
    # As a target of its own, protoc does not wait for the lower layers to be built.
    add_custom_target(xfer_${name}_messages DEPENDS ${name}.pb.cc)
    add_dependencies(xfer_${name} xfer_${name}_messages)
    set(generated ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.cc)
    target_sources(xfer_${name} PRIVATE ${generated})
    set_source_files_properties(${generated} PROPERTIES COMPILE_OPTIONS -w)
  endif()

  # A static library is never linked by itself. This is, so a call to a higher layer fails the build.
  if(BUILD_TESTING AND NOT XFER_SANITIZE)
    add_library(xfer_${name}_link_check MODULE $<TARGET_OBJECTS:xfer_${name}>)
    target_link_libraries(xfer_${name}_link_check PRIVATE xfer_${name})
    target_link_options(xfer_${name}_link_check PRIVATE LINKER:--no-undefined)
    set_target_properties(xfer_${name}_link_check PROPERTIES
      LINKER_LANGUAGE CXX LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  endif()
endfunction()

# For the sources that a small call passes through. Optimized as one, they take an eighth less time.
# Only libxfer is linked that way; other programs take the objects' plain half, which links faster.
# They are not vectorized, because a wide load stalls behind the narrow stores of the same fields.
# On x86 they call memset, because the string instruction takes long to start.
function(optimize_at_link_time)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT XFER_SANITIZE)
    set(options -O3 -fno-tree-vectorize -flto -ffat-lto-objects)
    if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
      list(APPEND options -mstringop-strategy=libcall)
    endif()
    set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${options}")
  endif()
endfunction()
