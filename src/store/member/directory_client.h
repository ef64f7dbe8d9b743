#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "net/dialer.h"
#include "net/pending_rpcs.h"
#include "store/member/local_segment.h"
#include "store/member/member_state.h"

namespace xfer::impl::store {

/// A member's client of the directory: the connection, and the segment handles received over it.
/// On the event loop it connects, reconnects after a loss, and feeds messages and time to
/// MemberStateMachine.
class DirectoryClient final : private MemberStateMachine::Environment {
 public:
  struct Setup {
    Settings settings;
    HostPort directory;
    uint64_t capacity = 0;
    std::string listen;
    bool is_colocated = false;  ///< The directory runs in this process.
    /// Called on the event loop when the directory wants a REPLICATE query.
    std::function<void()> on_replicate;
  };

  /// Counts the member's joins. Versions and segment numbers are valid within one term only.
  using Term = uint64_t;

  struct TermResponse {
    Term term = 0;
    proto::Response response;
  };

  /// Blocks until the member has joined.
  explicit DirectoryClient(Setup setup);
  DirectoryClient(const DirectoryClient&) = delete;
  DirectoryClient& operator=(const DirectoryClient&) = delete;
  ~DirectoryClient() override;

  /// The directory's lease, or XFER_TIMEOUT if that is shorter.
  Duration lease() const { return lease_; }
  /// Empty while the member is not joined.
  std::optional<Term> term();

  /// Sends the query and waits for the response. Resends it in each new term, until XFER_TIMEOUT.
  TermResponse rpc(const proto::Query& query);
  /// Like rpc(), but returns nothing if `term` ends before the response arrives.
  std::optional<proto::Response> rpc_within(Term term, const proto::Query& query);
  /// Sends the query without waiting for a response.
  void post_within(Term term, const proto::Query& query);

  /// Empty unless the segment is attached over connections that work.
  std::optional<tensor::Tensor> find_attached(Term term, uint64_t segment);
  /// These two throw if the segment is no longer valid, or cannot be reached.
  tensor::PendingAttachment start_attach(Term term, uint64_t segment);
  tensor::Tensor finish_attach(Term term, uint64_t segment, tensor::PendingAttachment pending);
  bool is_own(uint64_t segment);

  /// For a member that contributes a segment.
  const LocalSegment& local_segment() const { return *local_segment_; }
  /// Whether this member holds an object that should have several replicas.
  bool holds_replicated_objects();

 private:
  struct Segment {
    std::string handle;
    std::optional<tensor::Tensor> attached;
  };

  /// Under the mutex.
  Segment& find_segment(Term term, uint64_t segment);
  Term await_term(Time deadline);
  std::optional<proto::Response> rpc_until(Term term, const proto::Query& query, Time deadline);
  void post(Term term, proto::Query query, uint64_t number);

  // On the loop's thread.
  void register_segment(Time deadline);
  void await(std::unique_lock<std::mutex>& lock, Time deadline,
             const std::function<bool()>& is_ready);
  void dial();
  void on_authenticated(std::unique_ptr<MessageSocket> connection);
  void on_round_failed(const Dialer::Round& round);
  /// Resolves the directory's name again, because the directory may restart at another address.
  void resolve_again();
  void on_message(const std::string& bytes);
  void release_puts(const proto::Response& response);
  void tick();

  void send(const proto::ToDirectory& message) override;
  void redial(const std::string& why) override;
  void on_hello_reply(const proto::ToMember::HelloReply& hello_reply) override;
  void on_join_reply() override;
  void on_response(proto::Response& response) override;
  void on_segment(const proto::ToMember::Segment& segment) override;
  void on_replicate() override { setup_.on_replicate(); }
  void clear_version_tag(uint64_t offset) override { local_segment_->set_version_tag(offset, 0); }
  void copy_replica(uint64_t from, const proto::Record& record) override {
    local_segment_->copy_replica(from, record);
  }
  std::string rekey() override;
  bool is_fenced() override { return local_segment_->is_fenced(*endpoint_); }

  Setup setup_;
  std::vector<Address> addresses_;
  Credentials credentials_;
  std::unique_ptr<LocalSegment> local_segment_;  ///< Null for a pure client.
  std::unique_ptr<tensor::Endpoint> endpoint_;   ///< Set by the first HelloReply.
  bool is_registered_ = false;
  std::vector<std::string> early_rekeys_;  ///< They wait until the segment is registered.
  Duration lease_{};                       ///< Likewise.
  PendingRpcs<proto::Response> pending_rpcs_;

  std::mutex mutex_;
  std::condition_variable joined_;
  Term term_ = 0;
  bool is_joined_ = false;
  std::optional<Error> join_error_;  ///< Why the first join cannot succeed.
  std::string last_failure_;         ///< Why the member is not joined.
  std::map<uint64_t, Segment> segments_;
  std::string own_handle_;

  EventLoop loop_;
  Timer timer_{loop_};
  std::unique_ptr<Dialer> dialer_;
  std::unique_ptr<MessageSocket> connection_;
  std::future<std::vector<Address>> lookup_;
  Time resolved_at_ = Clock::now();
  bool is_leaving_ = false;
  MemberStateMachine state_;
};

}  // namespace xfer::impl::store
