#pragma once

#include <memory>
#include <string>
#include <vector>

#include "collectives/tuning/staging_layout.h"
#include "config/job_file.h"
#include "core/clock_source.h"
#include "membership/topology.h"
#include "quant/kernels.h"
#include "trace/trace_writer.h"
#include "transport/worker/worker.h"

namespace xfer::impl {

/// How a communicator's ranks relate to those of its predecessor. Empty in epoch 0.
struct CommunicatorOrigin {
  uint32_t epoch = 0;
  int former_size = 0;
  std::vector<int> former_ranks;  ///< By rank. XFER_NEWCOMER for those that had none.
  uint64_t last_common_call = 0;
  uint64_t last_own_call = 0;
};

/// Everything that start-up determines for a rank before it connects.
struct CommunicatorSetup {
  Topology ranks;
  std::vector<std::string> host_names;  ///< By rank.
  int device;
  Settings settings;
  StagingLayout layout;
  Kernels kernels;
  std::string secret;
  bool oversubscribed = false;          ///< The ranks outnumber the cores that they may use.
  std::vector<int64_t> pids;            ///< By rank.
  bool shares_loopback = true;          ///< All ranks share one loopback interface.
  std::shared_ptr<const JobFile> file;  ///< The config's job file, or null.
  CommunicatorOrigin origin;
  /// Calls and messages are numbered from this plus 1. Only tests change it.
  uint64_t count_from = 0;
  std::shared_ptr<TraceWriter> parent_trace;  ///< The parent communicator's trace.
  ClockSource* time = &ClockSource::of_system();
  std::shared_ptr<Worker> worker = Worker::of_this_process();
};

}  // namespace xfer::impl
