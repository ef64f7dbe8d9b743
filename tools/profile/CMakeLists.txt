# Reads profiles and reports on them. The xfer command links it, and the library does not.
find_package(simdjson REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(ZLIB REQUIRED GLOBAL)
find_library(XLSXWRITER_LIBRARY xlsxwriter REQUIRED)
find_library(CSV_LIBRARY csv REQUIRED)
find_path(UTFCPP_INCLUDE_DIR utf8cpp/utf8.h REQUIRED)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  output/page.html output/page.css output/page.js output/timeline.js)
file(READ output/page.html page)
file(READ output/page.css style)
file(READ output/page.js script)
file(READ output/timeline.js timeline_script)
file(CONFIGURE OUTPUT output/page.inc CONTENT "R\"page(${page})page\"" @ONLY)

add_library(xfer_profile STATIC
  model/host_ops.cc
  model/unicode.cc
  model/vendor_names.cc
  text/csv_reader.cc
  text/json_splitter.cc
  text/numbers.cc
  text/progress.cc
  text/text_stream.cc
  input/ascend.cc
  input/ascend_tables.cc
  input/chrome_trace.cc
  input/classification.cc
  input/correlation.cc
  input/event.cc
  input/load.cc
  input/locate.cc
  input/profile_builder.cc
  input/steps.cc
  job/activities.cc
  job/breakdown.cc
  job/collective_instances.cc
  job/job.cc
  job/latest_run.cc
  job/period.cc
  job/rank_trace.cc
  job/steps.cc
  job/synchronization.cc
  job/timeline.cc
  analysis/analysis.cc
  analysis/arrivals.cc
  analysis/attribution.cc
  analysis/bandwidth.cc
  analysis/cause.cc
  analysis/group_speeds.cc
  analysis/job_comparison.cc
  analysis/links.cc
  analysis/stragglers.cc
  analysis/time_tables.cc
  analysis/timeline_view.cc
  analysis/verdict.cc
  reports/alignment.cc
  reports/by_call.cc
  reports/by_name.cc
  reports/op_times.cc
  reports/comparison.cc
  reports/keys.cc
  reports/overall.cc
  reports/report.cc
  reports/op_stats.cc
  output/json.cc
  output/merged_trace.cc
  output/page.cc
  output/summary.cc
  output/workbook.cc)
target_include_directories(xfer_profile PUBLIC ${PROJECT_SOURCE_DIR}/tools PRIVATE ${PROJECT_BINARY_DIR}/tools)
target_include_directories(xfer_profile SYSTEM PRIVATE ${UTFCPP_INCLUDE_DIR})
target_link_libraries(xfer_profile
  PUBLIC xfer_internal ZLIB::ZLIB
  PRIVATE simdjson::simdjson yaml-cpp ${CSV_LIBRARY} ${XLSXWRITER_LIBRARY})
