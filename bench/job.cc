#include "job.h"

#include <xfer/mpi.h>

#include <array>
#include <cstdlib>

namespace xfer::bench {

/// A communicator apart from the one on which MPI is timed.
struct Job::World {
  MPI_Comm comm = MPI_COMM_NULL;
};

Job::Job() : world_(std::make_unique<World>()) {
  MPI_Init(nullptr, nullptr);
  MPI_Comm_dup(MPI_COMM_WORLD, &world_->comm);
  MPI_Comm_rank(world_->comm, &rank_);
  MPI_Comm_size(world_->comm, &size_);
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(world_->comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &local_rank_);
  MPI_Comm_free(&host);
  local_size_ = static_cast<int>(max(local_rank_)) + 1;
}

Job::~Job() { MPI_Finalize(); }

Communicator Job::connect(const Config& config) const { return init_mpi(world_->comm, config); }

void Job::barrier() const { MPI_Barrier(world_->comm); }

double Job::max(double value) const {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, world_->comm);
  return value;
}

uint64_t Job::sum(uint64_t value) const {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_UINT64_T, MPI_SUM, world_->comm);
  return value;
}

std::vector<std::string> Job::gather(const std::string& text) const {
  const int width = static_cast<int>(max(static_cast<double>(text.size()))) + 1;
  std::string all(static_cast<size_t>(width) * size_, '\0');
  text.copy(&all[static_cast<size_t>(width) * rank_], text.size());
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, all.data(), width, MPI_CHAR, world_->comm);
  std::vector<std::string> texts;
  for (size_t at = 0; at < all.size(); at += width) texts.emplace_back(&all[at]);
  return texts;
}

void Job::abort(int exit_code) const {
  MPI_Abort(world_->comm, exit_code);
  std::_Exit(exit_code);
}

std::string mpi_name() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace xfer::bench
