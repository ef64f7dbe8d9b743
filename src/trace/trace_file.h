#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/os/file_descriptor.h"

namespace xfer::impl {

/// A Chrome trace file. It is valid JSON after every write, so a killed rank leaves a usable trace.
class TraceFile {
 public:
  /// The version of the format in docs/tracing.md.
  static constexpr int kVersion = 1;
  /// Posted calls have made-up thread ids from this one, which is above all that Linux gives.
  static constexpr int kFirstPostedTrack = 1 << 22;

  /// How the name of a trace without a rank starts.
  static constexpr std::string_view kAccessPrefix = "access-";

  /// Whose calls a trace has: a rank's, or else the process's transfers and store calls.
  struct Owner {
    /// The `pid` of its events.
    int process() const;
    std::string name() const;

    std::string_view host;
    std::optional<int> rank;
    int ranks = 0;
  };

  /// Creates the folder if needed, and a file in it under an unused name. Throws on failure.
  TraceFile(const std::string& folder, const Owner& owner, uint64_t limit);

  const std::string& path() const { return path_; }
  /// The wall-clock time from which event timestamps count, in nanoseconds.
  int64_t base_time() const { return base_time_; }
  bool is_full() const { return is_full_; }

  /// Each event must start with a comma. Returns false if the events do not fit, and on every later
  /// call.
  bool append(std::string_view events);
  /// Adds to the file's count of dropped calls.
  void note_dropped(uint64_t calls);
  /// Records in the file that the rank ended cleanly.
  void note_finished();

 private:
  bool write(std::string_view events);

  std::string path_;
  FileDescriptor file_;
  int64_t base_time_;
  uint64_t limit_;
  uint64_t end_of_events_ = 0;
  uint64_t dropped_ = 0;
  bool is_full_ = false;
  bool is_finished_ = false;
};

}  // namespace xfer::impl
