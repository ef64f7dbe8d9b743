find_package(yaml-cpp REQUIRED)

add_layer(config SOURCES
  config_file.cc
  document.cc
  job_file.cc
  job_name.cc
  launcher.cc
  mooncake_store_config.cc
  rank_table.cc
  saved_text.cc
  LIBRARIES yaml-cpp)
