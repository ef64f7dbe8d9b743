#include "collectives/groups.h"

#include <algorithm>
#include <vector>

#include "collectives/arguments.h"

namespace xfer::impl {
namespace {

/// An all-gather among the members, by the parent's sends and receives.
class Gathering {
 public:
  Gathering(Communicator& parent, std::span<const int> members)
      : parent_(parent), members_(members) {
    // The tag tells apart groups that threads make at the same time. It ignores the list's order,
    // so that members who disagree on that still meet, and hear of it.
    uint32_t hash = 0;
    for (const int member : members)
      hash += (member + 1U) * (member + 0x9e3779b9U) * 0x85ebca6bU >> 8;
    tag_ = -1 - static_cast<int>(hash % INT32_MAX);
  }

  /// What the parent throws passes through, with its own account of who is at fault.
  static xfer_status all_gather(const void* send, void* recv, size_t bytes, double /*timeout*/,
                                void* context) {
    const Gathering& self = *static_cast<Gathering*>(context);
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a send only reads its buffer.
    const Buffer mine{static_cast<std::byte*>(const_cast<void*>(send)), bytes};
    auto* next = static_cast<std::byte*>(recv);
    std::vector<Request> batch;
    for (const int member : self.members_) {
      batch.push_back({{XFER_SEND, mine, bytes, XFER_UINT8, member, self.tag_}});
      batch.push_back({{XFER_RECV, {next, bytes}, bytes, XFER_UINT8, member, self.tag_}});
      next += bytes;
    }
    self.parent_.transfer("meeting a group's members", batch, nullptr);
    return XFER_OK;
  }

 private:
  Communicator& parent_;
  std::span<const int> members_;
  int tag_;
};

/// This rank's place among `members`.
int place_among(std::span<const int> members, const Topology& ranks) {
  std::vector<bool> seen(ranks.size());
  for (const int member : members) {
    require_rank("rank", member, ranks.size());
    if (seen[member]) fail(XFER_INVALID_ARGUMENT, "rank {} is in the list twice", member);
    seen[member] = true;
  }
  if (!seen[ranks.rank()]) {
    fail(XFER_INVALID_ARGUMENT, "rank {} is not in the list; only members make a group",
         ranks.rank());
  }
  return static_cast<int>(std::ranges::find(members, ranks.rank()) - members.begin());
}

}  // namespace

std::unique_ptr<Communicator> create_group(Communicator& parent, std::span<const int> members,
                                           const Config& config, StartOptions options) {
  int place = 0;
  try {
    place = place_among(members, parent.ranks());
  } catch (const Error& error) {
    parent.refuse_transfer(error);
    throw;
  }
  Gathering gathering(parent, members);
  const auto size = static_cast<int>(members.size());
  options.crowded = parent.setup().crowded;
  options.parent_trace = parent.trace();
  // What the members exchange may cross a network in the clear, which the parent's secret has not.
  return start_communicator(
      {place, size, exchange_by_callback(size, Gathering::all_gather, &gathering),
       parent.setup().secret},
      inherited_config(parent, config), options);
}

std::unique_ptr<Communicator> split(Communicator& parent, int color, int key,
                                    const Config& config) {
  struct Choice {
    int32_t color, key;
  };
  const Choice mine{color, key};
  std::vector<Choice> all(parent.size());
  parent.collective(untraced(plain_call(Operation::kAllGather, parent.ranks(),
                                        {&mine, all.data(), 2, XFER_INT32})),
                    nullptr);
  if (color == XFER_NO_COLOR) return nullptr;

  std::vector<int> members;
  for (const int rank : parent.ranks().everyone()) {
    if (all[rank].color == color) members.push_back(rank);
  }
  std::ranges::sort(members, {}, [&](int rank) { return std::pair(all[rank].key, rank); });
  return create_group(parent, members, config);
}

}  // namespace xfer::impl
