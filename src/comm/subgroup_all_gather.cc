// Bruck's all-gather: a member holds the items of the next 1, 2, 4, ... members around a ring, and
// in each step receives as many more from the member that far ahead.

#include "comm/subgroup_all_gather.h"

#include <algorithm>
#include <array>

#include "membership/activity.h"
#include "net/wire.h"

namespace xfer::impl {
namespace {

constexpr std::string_view kName = "meeting a group's members";

/// The time reserved before the timeout for following a chain of waiting members.
constexpr Duration kDiagnosisTime = std::chrono::seconds(3);

BufferView buffer_of(void* data, size_t bytes) { return {static_cast<std::byte*>(data), bytes}; }

class SubgroupAllGather final : public OobAllGather {
 public:
  SubgroupAllGather(Communicator& parent, std::span<const int> members)
      : parent_(parent), members_(members.begin(), members.end()), ring_(members_) {
    // The tag distinguishes groups that threads create concurrently. Neither the tag nor the ring
    // depends on the list's order, so members that disagree on the order still connect, and get an
    // error that says so.
    uint32_t hash = 0;
    for (const int member : members)
      hash += (member + 1U) * (member + 0x9e3779b9U) * 0x85ebca6bU >> 8;
    tag_ = -1 - static_cast<int>(hash % INT32_MAX);
    std::ranges::sort(ring_);
  }

  std::vector<std::string> all_gather(const std::string& item, Duration timeout) override {
    timeout_ = timeout;
    const size_t size = ring_.size();
    const size_t own = index_of(parent_.rank());
    std::vector<std::string> ahead = {item};
    for (size_t distance = 1; distance < size; distance *= 2) {
      const size_t count = std::min(distance, size - distance);
      std::ranges::move(step(std::span(ahead).first(count), ring_[(own + size - distance) % size],
                             ring_[(own + distance) % size]),
                        std::back_inserter(ahead));
    }
    std::vector<std::string> items;
    items.reserve(size);
    for (const int member : members_) {
      items.push_back(std::move(ahead[(index_of(member) + size - own) % size]));
    }
    return items;
  }

 private:
  size_t index_of(int member) const {
    return std::ranges::lower_bound(ring_, member) - ring_.begin();
  }

  /// Sends `items`, and receives as many.
  std::vector<std::string> step(std::span<const std::string> items, int to, int from) {
    const auto malformed = [&] {
      return parent_.errors().raise(
          {XFER_PEER_FAILED, fmt::format("rank {} sent a malformed message", from), {from}});
    };
    std::string out = to_wire(items).SerializeAsString();
    std::array<uint64_t, 2> bytes = {out.size(), 0};
    send_recv(buffer_of(&bytes.front(), sizeof(uint64_t)), to,
              buffer_of(&bytes.back(), sizeof(uint64_t)), from);
    if (bytes.back() > max_bytes(items.size())) throw malformed();
    std::string in(bytes.back(), '\0');
    send_recv(buffer_of(out.data(), out.size()), to, buffer_of(in.data(), in.size()), from);

    wire::Items message;
    auto received = message.ParseFromString(in) ? from_wire(message, items.size()) : std::nullopt;
    if (!received) throw malformed();
    return std::move(*received);
  }

  void send_recv(const BufferView& out, int to, const BufferView& in, int from) {
    std::array<SendRecvRequest, 2> batch = {{{{XFER_RECV, in, in.bytes, XFER_UINT8, from, tag_}},
                                             {{XFER_SEND, out, out.bytes, XFER_UINT8, to, tag_}}}};
    const Duration wait = timeout_ - std::min(timeout_ / 4, kDiagnosisTime);
    const std::shared_ptr<Request> request = parent_.transfers().post(kName, batch, timeout_);
    try {
      request->start_timeout();
      if (request->wait(Clock::now() + wait)) return;
      find_straggler(wait);
      request->wait(Request::kNoDeadline);
    } catch (...) {
      const Error error = parent_.errors().raise(Error::current().within(kName));
      request->abandon();
      throw Error(error);
    }
  }

  /// The member that `rank` waits for in this all-gather, according to its last known state.
  std::optional<int> awaited_by(int rank) const {
    const uint64_t word = parent_.transport().state(rank).transfer;
    for (const int member : ring_) {
      for (const xfer_direction direction : {XFER_SEND, XFER_RECV}) {
        if (word == transfer_word({.direction = direction, .peer = member, .tag = tag_}))
          return member;
      }
    }
    return std::nullopt;
  }

  // A transfer's timeout would blame this rank's partner, which may itself be waiting. Each member
  // waits for a member in an earlier step, so the chain is short, and its last member is at fault.
  void find_straggler(Duration waited) {
    std::vector<int> chain = {parent_.rank()};
    bool responds = true;
    while (const std::optional<int> next = responds ? awaited_by(chain.back()) : std::nullopt) {
      if (std::ranges::count(chain, *next) > 0) return;
      chain.push_back(*next);
      responds = parent_.transport().query(parent_.ranks().only(*next)).empty();
    }
    if (chain.size() <= 2) return;
    const int late = chain.back();
    const std::string why = responds
                                ? parent_.errors().peer_table().describe(parent_.ranks().only(late))
                                : "it does not answer";
    parent_.errors().raise({XFER_TIMED_OUT,
                            fmt::format("{}: timed out after {:g} s: rank {} did not arrive ({})",
                                        kName, to_seconds(waited), late, why),
                            {late}});
  }

  Communicator& parent_;
  std::vector<int> members_;
  std::vector<int> ring_;
  int tag_ = 0;
  Duration timeout_{};
};

}  // namespace

std::unique_ptr<OobAllGather> all_gather_by_parent(Communicator& parent,
                                                   std::span<const int> members) {
  return std::make_unique<SubgroupAllGather>(parent, members);
}

}  // namespace xfer::impl
