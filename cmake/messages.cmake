# Compiles a .proto file, given by its path within src/, into a library that xfer_internal links.
function(add_messages name path)
  set(from ${PROJECT_SOURCE_DIR}/src)
  set(into ${PROJECT_BINARY_DIR}/src)
  string(REGEX REPLACE "proto$" "pb" stem ${into}/${path})
  add_custom_command(OUTPUT ${stem}.cc ${stem}.h DEPENDS ${from}/${path}
                     COMMAND protobuf::protoc --cpp_out ${into} -I ${from} ${from}/${path})
  add_library(${name} STATIC ${stem}.cc)
  target_link_libraries(${name} PUBLIC xfer_messages)
  target_compile_options(${name} PRIVATE -w)
  target_link_libraries(xfer_internal PUBLIC ${name})
endfunction()
