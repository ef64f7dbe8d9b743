#pragma once

// What the C entry points share: the types behind the handles, and the way failures leave.

#include <xfer/xfer.h>

#include <cmath>
#include <memory>
#include <string_view>

#include "bootstrap/job_file.h"
#include "collectives/communicator.h"
#include "collectives/recovery/succession.h"
#include "collectives/status_desk.h"
#include "core/error.h"
#include "core/settings.h"
#include "device/stream.h"

// NOLINTBEGIN(readability-identifier-naming): the C interface names these.
struct xfer_config : xfer::impl::JobConfig {};
struct xfer_stream : xfer::impl::Stream {};
struct xfer_event : xfer::impl::StreamEvent {};
struct xfer_comm {
  std::unique_ptr<xfer::impl::Communicator> communicator;
  xfer::impl::StatusEntry status_entry{*communicator};
  xfer::impl::Succession succession{*communicator};
};
// NOLINTEND(readability-identifier-naming)

namespace xfer::impl {

/// Makes the exception being handled this thread's last error, led by `context` if there is one.
xfer_status report_current(std::string_view context) noexcept;

/// Runs the body of an entry point.
template <class Body>
xfer_status enter(std::string_view context, Body body) noexcept {
  try {
    body();
    return XFER_OK;
  } catch (...) {
    return report_current(context);
  }
}

template <class T>
T* require(std::string_view name, T* pointer) {
  if (pointer == nullptr) fail(XFER_INVALID_ARGUMENT, "{} is null", name);
  return pointer;
}

/// For a struct that carries its size.
template <class Struct>
void require_sized(std::string_view name, const Struct* value, std::string_view initializer) {
  if (require(name, value)->size < sizeof(Struct)) {
    fail(XFER_INVALID_ARGUMENT, "{}->size is {}; start from {}, which sets {}", name, value->size,
         initializer, sizeof(Struct));
  }
}

inline Duration require_seconds(double seconds, double least) {
  constexpr double kMost = 1e9;
  if (std::isnan(seconds) || seconds < least || seconds > kMost) {
    fail(XFER_INVALID_ARGUMENT, "the time is {:g} s; choose {:g} to {:g}", seconds, least, kMost);
  }
  return from_seconds(seconds);
}

inline Communicator& open(const xfer_comm* comm) {
  Communicator& communicator = *require("comm", comm)->communicator;
  communicator.birthplace().require_own("communicator");
  return communicator;
}

inline JobConfig config_or_default(const xfer_config* config) {
  return config != nullptr ? JobConfig(*config) : JobConfig();
}

/// Takes a communicator off the list of named ones.
void forget_name(const xfer_comm* comm);

}  // namespace xfer::impl
