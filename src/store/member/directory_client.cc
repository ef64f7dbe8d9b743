#include "store/member/directory_client.h"

#include <algorithm>

#include "core/crypto.h"
#include "core/log.h"
#include "store/directory/directory_server.h"

namespace xfer::impl::store {
namespace {

proto::ToDirectory message_for(proto::Query query, uint64_t number) {
  proto::ToDirectory message;
  query.set_number(number);
  *message.mutable_query() = std::move(query);
  return message;
}

}  // namespace

DirectoryClient::DirectoryClient(Setup setup)
    : setup_(std::move(setup)),
      addresses_(resolve(setup_.directory)),
      credentials_(credentials_for(addresses_.front(), setup_.settings)),
      state_({random_id(), setup_.capacity, setup_.is_colocated, setup_.settings.heartbeat_timeout},
             *this) {
  if (setup_.capacity > 0) local_segment_ = std::make_unique<LocalSegment>(setup_.capacity);
  dial();
  tick();
  loop_.start();
  try {
    const Time deadline = Clock::now() + setup_.settings.timeout;
    if (local_segment_) register_segment(deadline);
    await_term(deadline);
  } catch (...) {
    loop_.stop();
    throw;
  }
}

DirectoryClient::~DirectoryClient() {
  // The directory disconnects once it has the leave message. Without that message it would expect
  // this member back.
  constexpr std::chrono::milliseconds kLeaveTimeout{250};
  loop_.post([this] {
    is_leaving_ = true;
    state_.leave();
  });
  std::unique_lock lock(mutex_);
  joined_.wait_for(lock, kLeaveTimeout, [this] { return !is_joined_; });
  lock.unlock();
  loop_.stop();
}

std::optional<DirectoryClient::Term> DirectoryClient::term() {
  const std::scoped_lock lock(mutex_);
  return is_joined_ ? std::optional(term_) : std::nullopt;
}

// The caller's thread does this, so that the heartbeats of the whole process go on meanwhile.
void DirectoryClient::register_segment(Time deadline) {
  std::unique_lock lock(mutex_);
  await(lock, deadline, [this] { return endpoint_ != nullptr; });
  lock.unlock();
  local_segment_->register_with(*endpoint_);
  loop_.call([this] {
    is_registered_ = true;
    for (const std::string& message : std::exchange(early_rekeys_, {})) on_message(message);
  });
}

DirectoryClient::Term DirectoryClient::await_term(Time deadline) {
  std::unique_lock lock(mutex_);
  await(lock, deadline, [this] { return is_joined_; });
  return term_;
}

void DirectoryClient::await(std::unique_lock<std::mutex>& lock, Time deadline,
                            const std::function<bool()>& is_ready) {
  if (InterruptCheck::of_caller().wait(joined_, lock, deadline,
                                       [&] { return is_ready() || join_error_; })) {
    if (is_ready()) return;
    throw join_error_.value_or(Error(XFER_INTERNAL_ERROR, ""));
  }
  fail(XFER_TIMED_OUT, "the directory at {} has been out of reach for {:g} s ({})",
       setup_.directory.text(), to_seconds(setup_.settings.timeout),
       last_failure_.empty() ? "no answer" : last_failure_);
}

void DirectoryClient::post(Term term, proto::Query query, uint64_t number) {
  loop_.post([this, term, number, message = message_for(std::move(query), number)] {
    // No lock is needed: only this thread changes is_joined_ and term_.
    if (is_joined_ && term == term_) {
      send(message);
    } else {
      proto::Response none;
      pending_rpcs_.complete(number, none);
    }
  });
}

std::optional<proto::Response> DirectoryClient::rpc_until(Term term, const proto::Query& query,
                                                          Time deadline) {
  std::optional<proto::Response> response;
  try {
    response = pending_rpcs_.call(deadline, [&](uint64_t number) { post(term, query, number); });
  } catch (const Error& error) {
    if (error.status() != XFER_PEER_FAILED) throw;
    return std::nullopt;
  }
  if (!response) {
    fail(XFER_TIMED_OUT, "the directory at {} has not answered within {:g} s",
         setup_.directory.text(), to_seconds(setup_.settings.timeout));
  }
  return response->number() == 0 ? std::nullopt : std::move(response);
}

DirectoryClient::TermResponse DirectoryClient::rpc(const proto::Query& query) {
  const Time deadline = Clock::now() + setup_.settings.timeout;
  for (;;) {
    const Term term = await_term(deadline);
    if (auto response = rpc_until(term, query, deadline)) return {term, std::move(*response)};
  }
}

std::optional<proto::Response> DirectoryClient::rpc_within(Term term, const proto::Query& query) {
  return rpc_until(term, query, Clock::now() + setup_.settings.timeout);
}

void DirectoryClient::post_within(Term term, const proto::Query& query) { post(term, query, 0); }

std::optional<tensor::Tensor> DirectoryClient::find_attached(Term term, uint64_t segment) {
  const std::scoped_lock lock(mutex_);
  const auto found = segments_.find(segment);
  if (term != term_ || found == segments_.end()) return std::nullopt;
  const std::optional<tensor::Tensor>& attached = found->second.attached;
  return attached && !attached->attachment()->target().is_broken() ? attached : std::nullopt;
}

DirectoryClient::Segment& DirectoryClient::find_segment(Term term, uint64_t segment) {
  const auto found = segments_.find(segment);
  if (term != term_ || found == segments_.end()) fail(XFER_REVOKED, "its holder has gone");
  return found->second;
}

tensor::PendingAttachment DirectoryClient::start_attach(Term term, uint64_t segment) {
  std::unique_lock lock(mutex_);
  const std::string handle = find_segment(term, segment).handle;
  lock.unlock();
  return endpoint_->start_attach(handle);
}

tensor::Tensor DirectoryClient::finish_attach(Term term, uint64_t segment,
                                              tensor::PendingAttachment pending) {
  // Dropping an attachment may wait for the event loop, whose callbacks take the mutex.
  std::optional<tensor::Tensor> retired = pending.await();
  const std::scoped_lock lock(mutex_);
  std::optional<tensor::Tensor>& attached = find_segment(term, segment).attached;
  attached.swap(retired);
  return attached.value();
}

bool DirectoryClient::is_own(uint64_t segment) {
  const std::scoped_lock lock(mutex_);
  const auto found = segments_.find(segment);
  return found != segments_.end() && found->second.handle == own_handle_;
}

bool DirectoryClient::holds_replicated_objects() {
  bool holds = false;
  loop_.call([&] {
    holds = std::ranges::any_of(state_.records(),
                                [](const auto& entry) { return entry.second.replicas() > 1; });
  });
  return holds;
}

void DirectoryClient::send(const proto::ToDirectory& message) {
  if (connection_) connection_->send(message.SerializeAsString());
}

void DirectoryClient::dial() {
  // The delay prevents a busy loop against a directory that disconnects at once.
  const Duration delay = std::chrono::milliseconds(endpoint_ ? 10 : 0);
  dialer_ = std::make_unique<Dialer>(
      loop_, addresses_, credentials_,
      Dialer::Events{std::bind_front(&DirectoryClient::on_authenticated, this),
                     std::bind_front(&DirectoryClient::on_round_failed, this)},
      delay);
}

void DirectoryClient::on_round_failed(const Dialer::Round& round) {
  resolve_again();
  const std::scoped_lock lock(mutex_);
  last_failure_ = round.text();
  if (term_ > 0 || !round.has(CloseReason::kDenied)) return;
  join_error_.emplace(XFER_MISMATCH, "the directory does not admit this member: " + last_failure_);
  joined_.notify_all();
}

void DirectoryClient::resolve_again() {
  if (Clock::now() - resolved_at_ < std::chrono::seconds(1)) return;
  try {
    if (!lookup_.valid()) lookup_ = resolve_in_background(setup_.directory);
    if (lookup_.wait_for(Duration()) != std::future_status::ready) return;
    const std::vector<Address> found = lookup_.get();
    if (!std::ranges::is_permutation(found, addresses_)) {
      credentials_ = credentials_for(found.front(), setup_.settings);
      addresses_ = found;
      dial();
    }
  } catch (...) {
    log(LogLevel::kDebug, "{}", Error::current().what());
  }
  resolved_at_ = Clock::now();
}

void DirectoryClient::on_authenticated(std::unique_ptr<MessageSocket> connection) {
  connection_ = std::move(connection);
  dialer_.reset();
  connection_->set_events({nullptr, std::bind_front(&DirectoryClient::on_message, this),
                           [this](const CloseReason& closing) { state_.disconnect(closing.text); },
                           kMaxMessage});
  state_.connect();
}

void DirectoryClient::on_message(const std::string& bytes) {
  proto::ToMember message;
  if (!message.ParseFromString(bytes)) return;
  if (message.has_rekey() && local_segment_ && !is_registered_) {
    early_rekeys_.push_back(bytes);
    return;
  }
  try {
    state_.receive(message, Clock::now());
  } catch (const Error& error) {
    state_.disconnect(error.what());
    const std::scoped_lock lock(mutex_);
    if (term_ == 0) join_error_ = error;
    joined_.notify_all();
  }
}

void DirectoryClient::on_hello_reply(const proto::ToMember::HelloReply& hello_reply) {
  if (endpoint_) return;
  std::string listen = setup_.listen;
  if (listen.empty() && local_segment_ && !hello_reply.is_private()) {
    const Address near = Address::of_socket(connection_->socket());
    listen = near.is_loopback() || !setup_.settings.interface.empty() ? "0.0.0.0" : near.host();
  }
  Settings settings = setup_.settings;
  lease_ = std::min(state_.lease(), settings.timeout);
  settings.heartbeat_timeout = stall_time(lease_);
  auto endpoint = std::make_unique<tensor::Endpoint>(settings, listen);
  const std::scoped_lock lock(mutex_);
  endpoint_ = std::move(endpoint);
  joined_.notify_all();
  // The directory's lease may be much shorter than this member had assumed.
  timer_.set({}, [this] { tick(); });
}

void DirectoryClient::on_join_reply() {
  const std::scoped_lock lock(mutex_);
  ++term_;
  is_joined_ = true;
  joined_.notify_all();
}

void DirectoryClient::on_response(proto::Response& response) {
  if (response.number() != 0 && !pending_rpcs_.complete(response.number(), response))
    release_puts(response);
}

std::string DirectoryClient::rekey() {
  const std::string& handle = local_segment_->rekey(*endpoint_);
  const std::scoped_lock lock(mutex_);
  return own_handle_ = handle;
}

void DirectoryClient::on_segment(const proto::ToMember::Segment& segment) {
  Segment retired;
  const std::scoped_lock lock(mutex_);
  retired = std::exchange(segments_[segment.number()], {segment.handle(), std::nullopt});
  if (segment.handle().empty()) segments_.erase(segment.number());
}

void DirectoryClient::release_puts(const proto::Response& response) {
  if (!response.has_reserved()) return;
  proto::Query query;
  query.set_kind(proto::Query::COMMIT);
  *query.mutable_versions() = response.versions();
  query.mutable_outcomes()->Resize(response.versions_size(), proto::Query::FAILED);
  send(message_for(query, 0));
}

void DirectoryClient::tick() {
  timer_.set(heartbeat_interval(state_.lease()), [this] { tick(); });
  state_.tick(Clock::now());
}

void DirectoryClient::redial(const std::string& why) {
  if (!connection_) {
    resolve_again();
    dial();
    return;
  }
  if (!is_leaving_) log(LogLevel::kInfo, "lost the store's directory: {}", why);
  connection_.reset();
  early_rekeys_.clear();
  std::unique_lock lock(mutex_);
  is_joined_ = false;
  last_failure_ = why;
  const auto retired = std::exchange(segments_, {});
  joined_.notify_all();
  lock.unlock();
  pending_rpcs_.fail_all({XFER_PEER_FAILED, why});
  if (!is_leaving_) dial();
}

}  // namespace xfer::impl::store
