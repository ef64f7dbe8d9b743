add_messages(xfer_store_messages store/store.proto)

target_sources(xfer_internal PRIVATE
  catalog.cc desk.cc directory.cc directory_state.cc haul.cc holder.cc journal.cc journal_file.cc
  member_state.cc membership.cc shelf.cc store.cc)
target_sources(xfer PRIVATE ../api/store.cc)
