#pragma once

// Decides what an event is, where its own category and name do not tell.

#include "profile/input/parsed_trace.h"

namespace xfer::impl::profile {

/// Takes the events of categories that are not known for operators or kernels, where the trace has
/// no others, and otherwise leaves them out. Either draws a warning.
void classify_unknown_events(ParsedTrace& parsed);

/// Counts as communication the kernels that a collective's operator has launched, and names all
/// collectives. Call link_kernels() first.
void find_collectives(Profile& profile);

}  // namespace xfer::impl::profile
