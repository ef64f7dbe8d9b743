find_package(OpenSSL 3.0 REQUIRED GLOBAL)
find_package(Protobuf REQUIRED GLOBAL)

add_layer(net SOURCES
  acceptor.cc
  address.cc
  dialer.cc
  event_loop.cc
  hello.cc
  interfaces.cc
  message_socket.cc
  poller.cc
  sockets.cc
  stream_socket.cc
  wire.cc
  auth/auth_handshake.cc
  auth/credentials.cc
  auth/tls_session.cc
  LIBRARIES OpenSSL::SSL ${SODIUM_LIBRARY})
target_include_directories(xfer_net SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/src)
target_link_libraries(xfer_net PUBLIC protobuf::libprotobuf-lite)
# Only thin wrappers here are on the path of a call, and Asio is slow to optimize.
target_compile_options(xfer_net PRIVATE -O1)
target_compile_definitions(xfer_net PRIVATE BOOST_ASIO_DISABLE_CO_AWAIT)
