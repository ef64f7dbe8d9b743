add_executable(xfer-bench-device kernels.cc main.cc transfers.cc)
target_link_libraries(xfer-bench-device PRIVATE xfer xfer_internal)
