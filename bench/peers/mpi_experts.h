#pragma once

#include <functional>
#include <vector>

#include "collectives/experts/routing.h"
#include "quant/row_jobs.h"
#include "workloads/expert_workload.h"

namespace xfer::bench {

/// Does the work of an ExpertWorkload with MPI_Alltoallv, on the same buffers.
///
/// It has every advantage that MPI allows. A token goes to a rank once, a rank's own rows are not
/// packed unless they are compressed, the packed buffers are kept, and the routes and the kernels
/// are xfer's. Device memory is copied.
class MpiExperts {
 public:
  /// `placement` applies to the buffers that it allocates.
  MpiExperts(ExpertWorkload& workload, BufferLocation placement);

  void run();

 private:
  /// The counts and the displacements of an MPI_Alltoallv.
  struct Parts {
    /// Returns the total.
    size_t assign(int ranks, const std::function<size_t(int)>& count_of);

    std::vector<int> counts;
    std::vector<int> starts;
  };

  static void all_to_all(const void* send, const Parts& sent, void* recv, const Parts& received,
                         size_t unit_bytes);
  void route();
  void pack(const std::byte* input);
  void unpack(const std::byte* input, std::byte* output);
  void sum(const std::byte* input, std::byte* output);
  void run_sums(const std::byte* input, std::byte* output, const float* weights);
  impl::Stores stores_for(size_t bytes) const;
  /// Where this rank's own row is, among those for or from it: `index` if it is packed.
  impl::RowSumJob::Term own_term(uint64_t index, uint64_t input_row) const;

  ExpertWorkload& workload_;
  impl::Kernels kernels_;
  uint64_t streaming_size_;
  impl::Topology ranks_;  ///< Each rank counts as a host.
  impl::RoutingShape shape_;
  impl::Compression compression_;
  impl::Encoding wire_;
  size_t row_bytes_;
  size_t packed_bytes_;

  impl::OutgoingRoutes outgoing_;
  impl::IncomingRoutes incoming_;
  Parts sent_;
  Parts received_;
  size_t own_start_ = 0;  ///< This rank's own rows are packed after those that it sends.
  size_t received_rows_ = 0;
  std::vector<impl::RowEncodeJob::Row> selected_;
  std::vector<impl::RowOffsets> copies_;
  std::vector<impl::RowSumJob::Term> terms_;
  std::vector<impl::RowSumJob::Sum> sums_;

  BenchBuffer input_;  ///< Host copies of device arrays.
  BenchBuffer output_;
  BenchBuffer packed_;
  BenchBuffer arrived_;
};

}  // namespace xfer::bench
