#include "bootstrap/rendezvous.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/error.h"

namespace xfer::impl {
namespace {

/// Changes with anything that ranks exchange: reports, control blocks, labels and notices.
constexpr uint32_t kProtocolVersion = 1;

constexpr int kMaxRanks = 1 << 16;

/// Its size and first field never change, so that any two versions can tell each other apart.
struct Report {
  uint32_t version = kProtocolVersion;
  int32_t rank = 0;
  xfer_status status = XFER_OK;
  int32_t blamed = 0;  ///< The rank at fault, which may be the reporter.
  std::array<std::byte, Rendezvous::kMaxResult> result{};
  FixedText<496> error;
};
static_assert(sizeof(Report) == 1280);

void require_same_job(std::span<const Report> reports) {
  for (int rank = 0; std::cmp_less(rank, reports.size()); ++rank) {
    const Report& report = reports[rank];
    if (report.version != kProtocolVersion) {
      throw Error(XFER_MISMATCH,
                  fmt::format("rank {} speaks protocol version {}, and this rank version {}", rank,
                              report.version, kProtocolVersion),
                  {rank});
    }
    if (report.rank != rank) {
      throw Error(XFER_MISMATCH,
                  fmt::format("the process in place {} of the all-gather calls itself rank {}",
                              rank, report.rank),
                  {rank});
    }
  }
}

}  // namespace

Rendezvous::Rendezvous(int rank, int size, xfer_all_gather_fn all_gather, void* context)
    : rank_(rank), size_(size), all_gather_(all_gather), context_(context) {
  if (size < 1 || size > kMaxRanks) {
    fail(XFER_INVALID_ARGUMENT, "size is {}; choose 1 to {}", size, kMaxRanks);
  }
  if (all_gather == nullptr && size > 1) {
    fail(XFER_INVALID_ARGUMENT, "all_gather is null, which only a size of 1 allows");
  }
  if (rank < 0 || rank >= size) {
    fail(XFER_INVALID_ARGUMENT, "rank is {}; choose 0 to {}", rank, size - 1);
  }
}

void Rendezvous::exchange(std::span<std::byte> results, const std::function<void()>& step) const {
  const size_t each = results.size() / size_;
  Report mine;
  mine.rank = rank_;
  std::optional<Error> own_failure;
  try {
    step();
    std::ranges::copy(results.subspan(rank_ * each, each), mine.result.begin());
  } catch (...) {
    own_failure = Error::current();
    mine.status = own_failure->status();
    mine.blamed = own_failure->ranks().empty() ? rank_ : own_failure->ranks().front();
    mine.error = decltype(mine.error)(own_failure->what());
  }

  std::vector<Report> reports(size_, mine);
  const xfer_status status =
      size_ == 1 ? XFER_OK
                 : all_gather_(&mine, reports.data(), sizeof mine, to_seconds(timeout_), context_);
  if (own_failure && (status != XFER_OK || mine.blamed == rank_)) throw Error(*own_failure);
  if (status == XFER_TIMED_OUT) {
    fail(status, "not all {} ranks arrived within {:g} s", size_, to_seconds(timeout_));
  }
  if (status != XFER_OK) fail(status, "the all-gather failed: {}", status_name(status));
  require_same_job(reports);

  // A rank that blames another may only have seen the effect of that one's own failure.
  auto cause = std::ranges::find_if(
      reports, [](const Report& r) { return r.status != XFER_OK && r.blamed == r.rank; });
  if (cause == reports.end()) {
    cause = std::ranges::find_if(reports, [](const Report& r) { return r.status != XFER_OK; });
  }
  if (cause != reports.end()) {
    throw Error(cause->blamed == cause->rank ? XFER_PEER_FAILED : cause->status,
                fmt::format("rank {} could not start: {}", cause->rank, cause->error.view()),
                {cause->blamed});
  }
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    std::copy_n(reports[rank].result.data(), each, results.data() + (rank * each));
  }
}

}  // namespace xfer::impl
