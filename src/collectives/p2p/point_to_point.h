#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "collectives/engine/channel_set.h"
#include "collectives/p2p/send_recv_request.h"
#include "collectives/tuning/staging_layout.h"
#include "membership/topology.h"
#include "transport/worker/progress.h"

namespace xfer::impl {

/// The point-to-point state machine: it matches sends with receives and moves their data, any
/// number at once. It never waits for a peer, and uses no clock or thread. One thread uses it at a
/// time. Requests that wait for their match add nothing to the cost of an attempt.
///
/// A small send is eager, and uses credit that bounds the receiver's queue of unexpected messages.
/// Any other send is offered first, and its chunks follow once a receive has accepted it. So no
/// message waits in a channel for a receive to be posted, and tags can be received in any order.
///
/// A posted send can retract its offer until it has seen the acceptance, without the receiver's
/// help. A receive that accepts such an offer therefore stays first in line for its tag until the
/// first chunk comes. If a retraction comes instead, the receive takes the next message.
class PointToPoint {
 public:
  /// The most sends from one peer that may wait for their receives.
  static constexpr size_t kMaxUnexpected = size_t{1} << 20;

  /// `eager` holds a ring for each rank.
  PointToPoint(const Topology& ranks, const Settings& settings, const StagingLayout& layout,
               ChannelSet& channels, BufferView eager, uint32_t epoch);
  ~PointToPoint();

  /// Has `observer` called for each request that finds its match.
  void observe_matches(std::function<void(SendRecvRequest&)> observer) {
    on_match_ = std::move(observer);
  }

  /// The request must not move in memory until it is done, or until abandon().
  void post(SendRecvRequest& request);
  /// The straight path for a small blocking transfer, while no request is pending. Ends the request
  /// and returns true if that takes no more than an eager message on a mapped channel. A receive
  /// looks for it `polls` times. Otherwise nothing has changed, and the request must be posted.
  bool try_at_once(SendRecvRequest& request, int polls);
  /// Ends a request that has no match yet. A receive that has accepted an offer ends if the offer
  /// is retracted. Either way it is then done with `is_withdrawn` set.
  void withdraw(SendRecvRequest& request);
  /// After a failure: forgets all requests.
  void abandon();

  /// Advances all requests, and returns whether anything moved. With `every_peer` it also empties
  /// the channels that no request reads, whose senders may be waiting for room.
  bool advance(bool every_peer);
  /// Returns a request with a `batch` that has ended since it was posted, or null.
  SendRecvRequest* take_finished();

  /// The requests that are not done.
  size_t pending(xfer_direction direction) const { return pending_.at(direction); }
  /// The peers that such requests name.
  std::vector<int> awaited() const;
  bool awaits_any_peer() const { return !wildcards_.empty(); }
  /// As of the last advance(): whether data is under way, or a message waits for room.
  bool is_moving() const { return is_moving_; }

 private:
  using Queue = boost::intrusive::list<
      SendRecvRequest, boost::intrusive::member_hook<SendRecvRequest, SendRecvRequest::QueueHook,
                                                     &SendRecvRequest::queue_hook>>;
  template <auto key>
  struct KeyOf {
    using type = uint64_t;  // NOLINT(readability-identifier-naming)
    uint64_t operator()(const SendRecvRequest& request) const { return (request.*key)(); }
  };
  /// Requests with equal keys stay in the order of insertion.
  template <SendRecvRequest::IndexHook SendRecvRequest::* hook, auto key>
  using Index = boost::intrusive::multiset<
      SendRecvRequest,
      boost::intrusive::member_hook<SendRecvRequest, SendRecvRequest::IndexHook, hook>,
      boost::intrusive::key_of_value<KeyOf<key>>>;
  using ByTag = Index<&SendRecvRequest::tag_hook, &SendRecvRequest::tag_key>;
  using ById = Index<&SendRecvRequest::id_hook, &SendRecvRequest::id_key>;

  struct Envelope {
    enum Kind : uint32_t { kEager, kOffer, kAccept, kChunk, kCredit, kRetractableOffer, kRetract };

    uint64_t id = 0;
    uint64_t count = 0;  ///< Elements, or bytes of credit for kCredit.
    uint32_t epoch = 0;
    Kind kind = kEager;
    xfer_dtype type = XFER_UINT8;
    int32_t tag = 0;
  };

  /// An eager message or an offer that no receive has taken yet.
  struct Unexpected {
    Envelope envelope;
    std::vector<std::byte> data;
  };

  struct Peer;

  void advance_sends(Peer& to);
  bool is_small(const Peer& with, size_t bytes) const;
  bool send_at_once(Peer& to, const SendRecvRequest& request);
  bool receive_at_once(Peer& from, const SendRecvRequest& request, int polls);
  bool begin_send(Peer& to, SendRecvRequest& request);
  bool send_chunk(Peer& to, SendRecvRequest& request);
  void finish_once_sent(Peer& to, SendRecvRequest& request);
  void signal(Peer& to, const MessageHeader& header);
  void return_credit(Peer& to);

  void read_channel(Peer& from);
  bool fetch(Peer& from, const Message& message);
  void dispatch(Peer& from, const Message& message);
  void on_arrival(Peer& from, const Envelope& envelope, const BufferView& data);
  void on_retraction(Peer& from, const Envelope& envelope);
  void on_chunk(Peer& from, SendRecvRequest& request, const BufferView& data);
  /// The receive that gets the peer's next message with `tag`, or null. A wildcard is bound to the
  /// peer.
  SendRecvRequest* next_receive(Peer& from, int tag);
  void match_unexpected(Peer& from, int tag);
  void match_any_sender(int tag);
  void match(Peer& from, SendRecvRequest& request, const Envelope& envelope,
             const BufferView& data);
  void require_agreement(const SendRecvRequest& request, const Envelope& envelope) const;
  void copy_in(SendRecvRequest& request, const BufferView& data);

  Peer& peer(int rank);
  /// Counts one more request that names the peer.
  Peer& add_request_of(int rank);
  void finish(SendRecvRequest& request);
  MessageHeader header(Envelope::Kind kind, const SendRecvRequest& request) const;

  const Topology& ranks_;
  const Settings& settings_;
  const StagingLayout& layout_;
  ChannelSet& channels_;
  BufferView eager_;
  uint32_t epoch_;
  size_t full_credit_;

  std::vector<std::unique_ptr<Peer>> peers_;
  std::vector<Peer*> active_;  ///< Those that have requests, or messages that wait for room.
  ByTag wildcards_;            ///< Receives from any peer that have no sender yet.
  Queue finished_;
  std::array<size_t, 2> pending_{};  ///< By direction.
  std::function<void(SendRecvRequest&)> on_match_;
  uint64_t last_id_ = 0;
  uint64_t last_order_ = 0;
  int last_sender_ = 0;
  bool has_moved_ = false;
  bool is_moving_ = false;
};

}  // namespace xfer::impl
