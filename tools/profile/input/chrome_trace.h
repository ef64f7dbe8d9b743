#pragma once

#include "core/error.h"
#include "profile/input/event.h"
#include "profile/input/parsed_trace.h"
#include "profile/text/text_stream.h"

namespace xfer::impl::profile {

/// Thrown for a file that is not a trace at all.
class NoTrace : public Error {
 public:
  explicit NoTrace(const std::string& text) : Error(XFER_INVALID_ARGUMENT, text) {}
};

/// The key that marks the output of `xfer merge`, which is no rank's trace.
inline constexpr std::string_view kMergedKey = "xferMerged";

/// Takes each event of a trace. The parser has just read it.
using EventSink = std::function<void(const Event&, EventParser&)>;

/// Reads an object with `traceEvents`, or a bare array. Throws if it is no trace, or is damaged
/// anywhere but at its end. What stands beside the events goes into `parsed`.
void read_chrome_trace(TextStream& stream, ParsedTrace& parsed, const EventSink& sink);

}  // namespace xfer::impl::profile
