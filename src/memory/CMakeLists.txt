add_layer(memory SOURCES
  blocks.cc
  child_tracker.cc
  copy.cc
  heap.cc
  range_allocator.cc
  release_listener.cc
  segment.cc)
optimize_at_link_time(blocks.cc heap.cc)
