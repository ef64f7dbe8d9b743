// Preloaded into xfer-bench. Each rank appends a line for each xfer_all_reduce and each wait to the
// file $WATCH_FILE.RANK, and after each all-reduce sleeps for $WATCH_DELAY_<RANK> milliseconds.

#include <dlfcn.h>
#include <xfer/xfer.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

namespace {

std::string variable(const std::string& name) {
  const char* const value = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

void note(const std::string& line) {
  if (const std::string path = variable("WATCH_FILE"); !path.empty())
    std::ofstream(path + "." + variable("OMPI_COMM_WORLD_RANK"), std::ios::app) << line << '\n';
}

std::string offset_in_line(const void* address) {
  return std::to_string(reinterpret_cast<uintptr_t>(address) % 64);
}

}  // namespace

xfer_status xfer_all_reduce(const void* send, void* recv, uint64_t count, xfer_dtype type,
                            xfer_op op, xfer_comm* comm, xfer_stream* stream) {
  static const auto real =
      reinterpret_cast<decltype(&xfer_all_reduce)>(::dlsym(RTLD_NEXT, __func__));
  note((stream != nullptr ? "post " : "call ") + offset_in_line(send) + " " + offset_in_line(recv));
  const xfer_status status = real(send, recv, count, type, op, comm, stream);
  const std::string delay = variable("WATCH_DELAY_" + variable("OMPI_COMM_WORLD_RANK"));
  if (!delay.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(std::stoi(delay)));
  return status;
}

xfer_status xfer_request_wait(xfer_request* request) {
  static const auto real =
      reinterpret_cast<decltype(&xfer_request_wait)>(::dlsym(RTLD_NEXT, __func__));
  note("wait");
  return real(request);
}
