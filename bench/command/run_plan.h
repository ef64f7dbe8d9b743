#pragma once

#include <optional>
#include <string>
#include <vector>
#include <xfer/xfer.hpp>

#include "command/options.h"
#include "config/job_file.h"

namespace xfer::bench {

/// Everything that the command line and its config file ask to run.
class RunPlan {
 public:
  /// Returns nothing if it printed the help or the version.
  static std::optional<RunPlan> read(int argc, char** argv);

  const Flags& flags() const { return flags_; }

  /// For a run without MPI: this rank, the number of ranks and the rendezvous address.
  Config rendezvous_config() const;
  /// Throws if the flags name another rank or size than MPI does.
  void require_same_as_mpi(int rank, int size) const;

  /// The command line's operation, or else the file's cases.
  std::vector<Options> cases(int ranks, int local_ranks) const;

  /// Null if there is no config file.
  const impl::JobFile* file() const { return job_.file.get(); }
  /// A config with the file loaded and the flags' settings, as the library will read it.
  Config config() const;
  impl::Settings settings(int rank, int size) const { return job_.for_rank(rank, size).resolve(); }

 private:
  int find_size() const;
  int find_rank(int size) const;

  std::vector<std::string> arguments_;
  Flags flags_;
  impl::JobConfig job_;
};

}  // namespace xfer::bench
