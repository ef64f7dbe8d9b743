add_messages(xfer_access_messages tensor/remote/access.proto)

target_sources(xfer_internal PRIVATE
  endpoint.cc
  layout.cc
  mover.cc
  operations.cc
  pattern.cc
  plan.cc
  remote/attachment.cc
  remote/courier.cc
  remote/frames.cc
  remote/handle.cc
  remote/inbox.cc
  remote/line.cc
  remote/link.cc
  remote/owner.cc
  remote/pipe.cc
  remote/server.cc
  remote/session.cc
  selection.cc
  tensor.cc)
target_sources(xfer PRIVATE ../api/endpoints.cc ../api/tensors.cc)
