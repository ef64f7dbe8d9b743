add_layer(trace SOURCES
  access_tracer.cc
  cycle_counter.cc
  trace_backlog.cc
  trace_file.cc
  trace_writer.cc)
