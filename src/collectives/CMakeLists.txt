add_layer(collectives SOURCES
  arguments.cc
  call.cc
  algorithms/all_reduce.cc
  algorithms/compressed.cc
  algorithms/experts.cc
  algorithms/rooted.cc
  algorithms/scatter_gather.cc
  engine/channel_set.cc
  engine/engine.cc
  engine/plan.cc
  engine/plan_cache.cc
  engine/routed_steps.cc
  engine/straight_path.cc
  experts/arguments.cc
  experts/incoming_routes.cc
  experts/outgoing_routes.cc
  experts/placement.cc
  experts/row_layout.cc
  experts/row_mover.cc
  on_stream/stream_engine.cc
  on_stream/stream_flags.cc
  p2p/point_to_point.cc
  p2p/straight_transfer.cc
  p2p/transfer_arguments.cc
  tuning/algorithm_choice.cc
  tuning/cost_model.cc
  tuning/staging_layout.cc)
optimize_at_link_time(arguments.cc engine/channel_set.cc engine/engine.cc engine/straight_path.cc
  p2p/point_to_point.cc p2p/straight_transfer.cc p2p/transfer_arguments.cc)
