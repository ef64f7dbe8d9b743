#pragma once

#include <cstdint>
#include <string>
#include <vector>
#include <xfer/xfer.hpp>

namespace xfer::bench {

/// The processes that the launcher started. The benchmark coordinates them through MPI, so that
/// its verdicts do not rest on the library that it checks.
class Job {
 public:
  Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  int rank() const { return rank_; }
  int size() const { return size_; }
  int local_rank() const { return local_rank_; }
  /// The most ranks on any one host.
  int local_size() const { return local_size_; }

  Communicator connect(const Config& config) const;

  void barrier() const;
  double max(double value) const;
  uint64_t sum(uint64_t value) const;
  /// Every rank's text, on every rank.
  std::vector<std::string> gather(const std::string& text) const;

  /// Ends all ranks.
  [[noreturn]] void abort(int exit_code) const;

 private:
  struct World;

  std::unique_ptr<World> world_;
  int rank_ = 0;
  int size_ = 0;
  int local_rank_ = 0;
  int local_size_ = 0;
};

/// Such as "Open MPI v4.1.4".
std::string mpi_name();

}  // namespace xfer::bench
