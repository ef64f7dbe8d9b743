find_package(CLI11 REQUIRED)

add_subdirectory(profile)

add_executable(xfer_command main.cc check.cc info.cc metrics_server.cc profiles.cc status.cc
                            store.cc)
target_link_libraries(xfer_command PRIVATE xfer_bench_options xfer_profile CLI11::CLI11)
set_target_properties(xfer_command PROPERTIES OUTPUT_NAME xfer)
# Parsing flags and a few requests is not worth the time that optimizing CLI11 and Beast takes.
set_source_files_properties(main.cc metrics_server.cc PROPERTIES COMPILE_OPTIONS -O0)
