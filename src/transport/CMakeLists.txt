# Headers alone: libfabric is loaded on first use.
find_path(FABRIC_INCLUDE_DIR rdma/fabric.h REQUIRED)

add_layer(transport SOURCES
  stall_detector.cc
  channel/channel.cc
  channel/cma.cc
  channel/staging_ring.cc
  channel/stream_channel.cc
  fabric/endpoint.cc
  fabric/fabric_stream.cc
  fabric/library.cc
  fabric/orphaned_sockets.cc
  fabric/providers.cc
  network/control_link.cc
  network/flooder.cc
  network/liveness_page.cc
  network/local_endpoint.cc
  network/network_transport.cc
  network/wireup.cc
  shm/handshake.cc
  shm/local_socket.cc
  shm/ring_stream.cc
  shm/shm_transport.cc
  tcp/tcp_stream.cc
  worker/backoff.cc
  worker/callback_threads.cc
  worker/request.cc
  worker/request_queue.cc
  worker/staging_pool.cc
  worker/worker.cc)
target_include_directories(xfer_transport SYSTEM PUBLIC ${FABRIC_INCLUDE_DIR})
optimize_at_link_time(channel/channel.cc channel/staging_ring.cc)
