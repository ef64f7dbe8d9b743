add_messages(xfer_store_messages store/store.proto)

target_sources(xfer_internal PRIVATE
  catalog.cc desk.cc directory.cc haul.cc membership.cc shelf.cc store.cc)
target_sources(xfer PRIVATE ../api/store.cc)
