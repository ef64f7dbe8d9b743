// A mixture of experts as one process computes it, and a rank's calls checked against that. It
// shares no code with the library.
#pragma once

#include <optional>
#include <random>
#include <string_view>
#include <vector>

#include "support/quantizer.h"
#include "support/ranks.h"

namespace xfer::test {

/// A character for each rank: the name of its host.
using Hosts = std::string_view;

/// Connects with chunks of `chunk_size`, and the least staging that there can be.
void run_on_hosts(Hosts hosts, const char* chunk_size,
                  const std::function<void(Communicator&)>& body);

/// All ranks' expert ids, and where the experts are.
struct Mixture {
  /// Each rank has up to `most_tokens`, with random ids. A tenth of those are -1.
  Mixture(int ranks, int expert_count, int ids_for_each, size_t most_tokens, uint64_t seed);

  size_t tokens_on(int rank) const { return ids[rank].size() / top_k; }
  int rank_of(int64_t id) const;
  /// In the order of dispatch's rows.
  std::vector<xfer_row_source> sources_on(int rank) const;
  Routing route(Communicator& comm, StreamRef stream = {}) const;

  int experts;
  int top_k;
  RoutingOptions options;
  std::vector<std::vector<int64_t>> ids;  ///< By rank.
};

/// The data of one dispatch and one combine.
struct Layer {
  /// What the other ranks and the experts make of a row.
  Floats received(const Floats& row) const;
  Floats token(int rank, size_t index) const;
  Floats expert_output(const xfer_row_source& source) const;
  Floats weights_on(const Mixture& mixture, int rank) const;

  // A rank's arrays, in `type`.
  Bytes tokens_on(const Mixture& mixture, int rank) const;
  Bytes dispatched_to(const Mixture& mixture, int rank) const;
  Bytes outputs_on(const Mixture& mixture, int rank) const;
  Bytes combined_on(const Mixture& mixture, int rank) const;

  size_t hidden = 1;
  xfer_dtype type = XFER_BF16;
  xfer_dtype output = type;
  bool has_weights = true;
  std::optional<Compression> how;
  uint64_t seed = 0;
};

/// One rank's arrays for a layer, in chosen kinds of memory.
class LayerArrays {
 public:
  LayerArrays(Communicator& comm, const Mixture& mixture, const Layer& layer, uint64_t rows,
              Where input, Where output);

  /// Writes the inputs again, for other ids that have the same shape.
  void fill(const Mixture& mixture);
  void dispatch(xfer_routing* routing, xfer_stream* stream = nullptr) const;
  void combine(xfer_routing* routing, xfer_stream* stream = nullptr) const;
  /// The rows that are not used must be as they were.
  void expect_as_in_one_process() const;

  Bytes rows() const { return rows_.read(); }
  Bytes sums() const { return sums_.read(); }

 private:
  Communicator& comm_;
  const Layer& layer_;
  Placed tokens_, rows_, outputs_, weights_, sums_;
  Bytes expected_rows_, expected_sums_;
};

/// Makes a dispatch and a combine, and checks them and all that the routing tells.
void expect_as_in_one_process(Communicator& comm, const Mixture& mixture, const Routing& routing,
                              const Layer& layer, Where input = Where::kHeap,
                              Where output = Where::kHeap);

}  // namespace xfer::test
