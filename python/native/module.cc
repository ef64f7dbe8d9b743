#include "calling.h"
#include "owned.h"

using namespace xfer::python;

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  // Frameworks keep communicators and buffers in globals that outlive the module.
  nb::set_leak_warnings(false);
  module.def("version", xfer_version);
  bind_local_calls(module);
  bind_streams(module);
  nb::class_<Communicator> communicator(module, "Communicator");
  bind_posted_calls(module, communicator);
  bind_communicator(module, communicator);
  bind_collectives(communicator);
  bind_experts(module, communicator);
  bind_stream_timeouts(module);
  bind_torch_all_reduce(module);
  bind_tensors(module);
  bind_store(module);
}
