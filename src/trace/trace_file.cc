#include "trace/trace_file.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <filesystem>

#include "core/error.h"
#include "core/json.h"
#include "core/log.h"
#include "core/text.h"

namespace xfer::impl {
namespace {

int64_t last_midnight() {
  const auto day = std::chrono::floor<std::chrono::days>(std::chrono::system_clock::now());
  return std::chrono::nanoseconds(day.time_since_epoch()).count();
}

iovec piece_of(std::string_view text) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a write only reads it.
  return {const_cast<char*>(text.data()), text.size()};
}

}  // namespace

int TraceFile::Owner::process() const { return rank.value_or(::getpid()); }

std::string TraceFile::Owner::name() const {
  return fmt::format("{} {}", rank ? "rank" : "process", process());
}

TraceFile::TraceFile(const std::string& folder, const Owner& owner, uint64_t limit)
    : base_time_(last_midnight()), limit_(limit) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  for (int copy = 0; !file_; ++copy) {
    path_ = fmt::format("{}/{}{}{}.json", folder, owner.rank ? "rank" : kAccessPrefix,
                        owner.process(), copy > 0 ? fmt::format(".{}", copy) : "");
    const int fd = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0 && errno != EEXIST) {
      fail(XFER_INVALID_ARGUMENT, "XFER_TRACE: cannot write a trace in '{}': {}", folder,
           error ? error.message() : std::strerror(errno));
    }
    if (fd >= 0) file_ = {fd, "making a trace"};
  }
  const std::string job =
      owner.rank
          ? fmt::format(R"("distributedInfo":{{"backend":"xfer","rank":{},"world_size":{}}},)",
                        *owner.rank, owner.ranks)
          : "";
  append(fmt::format(R"({{"xfer":{{"version":{},"host":{},"pid":{}}},{})"
                     R"("displayTimeUnit":"ns","baseTimeNanoseconds":{},"traceEvents":[)"
                     "\n"
                     R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":{}}}}})",
                     kVersion, json_string(owner.host), ::getpid(), job, base_time_,
                     owner.process(),
                     json_string(fmt::format("{} on {}", owner.name(), owner.host))));
}

bool TraceFile::append(std::string_view events) {
  if (is_full_) return false;
  if (end_of_events_ + events.size() > limit_) {
    log(LogLevel::kWarn, "{} ends here, at the XFER_TRACE_SIZE of {}", path_, format_size(limit_));
  } else if (write(events)) {
    end_of_events_ += events.size();
    return true;
  } else {
    log(LogLevel::kWarn, "{} ends here: {}", path_, std::strerror(errno));
    std::ignore = ::ftruncate(file_.get(), static_cast<off_t>(end_of_events_));
    write({});
  }
  is_full_ = true;
  return false;
}

void TraceFile::note_dropped(uint64_t calls) {
  dropped_ += calls;
  write({});
}

void TraceFile::note_finished() {
  is_finished_ = true;
  write({});
}

// The JSON ending never gets shorter, so it always overwrites all of the previous one.
bool TraceFile::write(std::string_view events) {
  const std::string ending =
      fmt::format("\n],\"finished\":{:>5},\"droppedCalls\":{}}}\n", is_finished_, dropped_);
  const std::array pieces = {piece_of(events), piece_of(ending)};
  errno = ENOSPC;  // The error to report for a short write.
  return std::cmp_equal(
      ::pwritev(file_.get(), pieces.data(), pieces.size(), static_cast<off_t>(end_of_events_)),
      events.size() + ending.size());
}

}  // namespace xfer::impl
