#include "store/membership.h"

#include <algorithm>

#include "core/log.h"
#include "store/directory.h"

namespace xfer::impl::store {
namespace {

proto::ToDirectory asking(proto::Question question, uint64_t number) {
  proto::ToDirectory message;
  question.set_number(number);
  *message.mutable_question() = std::move(question);
  return message;
}

}  // namespace

Membership::Membership(Setup setup)
    : setup_(std::move(setup)),
      addresses_(resolve(setup_.directory)),
      credentials_(credentials_for(addresses_.front(), setup_.settings)),
      lease_(setup_.settings.heartbeat_timeout) {
  if (setup_.capacity > 0) shelf_ = std::make_unique<Shelf>(setup_.capacity);
  dial();
  tick();
  loop_.start("xfer-store");
  try {
    await_term(Clock::now() + setup_.settings.timeout);
  } catch (...) {
    loop_.stop();
    throw;
  }
}

Membership::~Membership() {
  loop_.stop();
  if (shelf_) shelf_->drop_all();
}

Membership::Term Membership::await_term(Time deadline) {
  std::unique_lock lock(mutex_);
  if (Interrupt::of_caller().wait(joined_, lock, deadline,
                                  [this] { return is_joined_ || refusal_; })) {
    if (is_joined_) return term_;
    throw refusal_.value_or(Error(XFER_INTERNAL_ERROR, ""));
  }
  fail(XFER_TIMED_OUT, "the directory at {} has been out of reach for {:g} s ({})",
       setup_.directory.text(), to_seconds(setup_.settings.timeout),
       trouble_.empty() ? "no answer" : trouble_);
}

void Membership::post(Term term, proto::Question question, uint64_t number) {
  loop_.post([this, term, number, message = asking(std::move(question), number)] {
    // Only this thread changes the two.
    if (is_joined_ && term == term_) {
      send(message);
    } else {
      proto::Answer none;
      answers_.give(number, none);
    }
  });
}

std::optional<proto::Answer> Membership::ask_until(Term term, const proto::Question& question,
                                                   Time deadline) {
  std::optional<proto::Answer> answer;
  try {
    answer = answers_.ask(deadline, [&](uint64_t number) { post(term, question, number); });
  } catch (const Error& error) {
    if (error.status() != XFER_PEER_FAILED) throw;
    return std::nullopt;
  }
  if (!answer) {
    fail(XFER_TIMED_OUT, "the directory at {} has not answered within {:g} s",
         setup_.directory.text(), to_seconds(setup_.settings.timeout));
  }
  return answer->number() == 0 ? std::nullopt : std::move(answer);
}

Membership::Heard Membership::ask(const proto::Question& question) {
  const Time deadline = Clock::now() + setup_.settings.timeout;
  for (;;) {
    const Term term = await_term(deadline);
    if (auto answer = ask_until(term, question, deadline)) return {term, std::move(*answer)};
  }
}

std::optional<proto::Answer> Membership::ask_within(Term term, const proto::Question& question) {
  return ask_until(term, question, Clock::now() + setup_.settings.timeout);
}

void Membership::tell_within(Term term, const proto::Question& question) {
  post(term, question, 0);
}

tensor::Tensor Membership::attach(Term term, uint64_t segment) {
  std::unique_lock lock(mutex_);
  const auto find = [&] {
    const auto found = segments_.find(segment);
    if (term != term_ || found == segments_.end()) fail(XFER_REVOKED, "its holder has gone");
    return &found->second;
  };
  const Segment known = *find();
  if (known.attached && known.attached->attachment()->link().is_usable()) return *known.attached;
  lock.unlock();
  const tensor::Tensor attached = endpoint_->attach(known.handle);
  lock.lock();
  find()->attached = attached;
  return attached;
}

bool Membership::is_own(uint64_t segment) {
  const std::scoped_lock lock(mutex_);
  const auto found = segments_.find(segment);
  return found != segments_.end() && found->second.handle == own_handle_;
}

void Membership::send(const proto::ToDirectory& message) {
  if (connection_) connection_->send(message.SerializeAsString());
}

void Membership::dial() {
  // A pause, lest a directory that hangs up at once be dialed without end.
  const Duration delay = std::chrono::milliseconds(endpoint_ ? 10 : 0);
  asked_at_ = Clock::now();
  dialer_ =
      std::make_unique<Dialer>(loop_, addresses_, credentials_,
                               Dialer::Events{std::bind_front(&Membership::on_admitted, this),
                                              std::bind_front(&Membership::on_round_failed, this)},
                               delay);
}

void Membership::on_round_failed(const Dialer::Round& round) {
  const Time now = Clock::now();
  if (std::ranges::count(round.closings, Closing::kRefused, &Closing::kind) ==
      std::ssize(round.closings)) {
    keep_in_touch(asked_at_);
  }
  asked_at_ = now;
  follow_name();
  const std::scoped_lock lock(mutex_);
  trouble_ = round.text();
  if (term_ > 0 || !round.has(Closing::kDenied)) return;
  refusal_.emplace(XFER_MISMATCH, "the directory does not admit this member: " + trouble_);
  joined_.notify_all();
}

void Membership::follow_name() {
  if (Clock::now() - resolved_at_ < std::chrono::seconds(1)) return;
  try {
    const std::vector<Address> found = resolve(setup_.directory);
    if (!std::ranges::is_permutation(found, addresses_)) {
      credentials_ = credentials_for(found.front(), setup_.settings);
      addresses_ = found;
      dial();
    }
  } catch (const Error& error) {
    log(LogLevel::kDebug, "{}", error.what());
  }
  resolved_at_ = Clock::now();
}

void Membership::on_admitted(std::unique_ptr<Connection> connection) {
  connection_ = std::move(connection);
  dialer_.reset();
  connection_->set_events({nullptr, std::bind_front(&Membership::hear, this),
                           [this](const Closing& closing) { lose(closing.text); }, kMaxMessage});
  asked_at_ = Clock::now();
  proto::ToDirectory message;
  message.mutable_hello();
  send(message);
}

void Membership::hear(const std::string& bytes) {
  proto::ToMember message;
  if (!message.ParseFromString(bytes)) return;
  try {
    if (message.has_answer()) {
      proto::Answer& answer = *message.mutable_answer();
      if (answer.number() != 0 && !answers_.give(answer.number(), answer)) release_puts(answer);
    } else if (message.has_beat()) {
      if (is_joined_) in_touch_at_ = Time(Duration(message.beat()));
    } else if (message.has_orders()) {
      obey(message.orders());
    } else if (message.has_segment()) {
      take_segment(message.segment());
    } else if (message.has_rekey()) {
      rekey(message.rekey());
      report_fence();
    } else if (message.has_greeting()) {
      join(message.greeting());
    } else if (message.has_welcome()) {
      directory_ = greeted_by_;
      in_touch_at_ = asked_at_;
      const std::scoped_lock lock(mutex_);
      ++term_;
      is_joined_ = true;
      joined_.notify_all();
    }
  } catch (const Error& error) {
    if (shelf_) shelf_->drop_all();
    lose(error.what());
    const std::scoped_lock lock(mutex_);
    if (term_ == 0) refusal_ = error;
    joined_.notify_all();
  }
}

void Membership::join(const proto::ToMember::Greeting& greeting) {
  if (!endpoint_) {
    std::string listen = setup_.listen;
    if (listen.empty() && shelf_ && !greeting.is_private()) {
      const Address near = Address::of_socket(connection_->socket());
      listen = near.is_loopback() || !setup_.settings.interface.empty() ? "0.0.0.0" : near.host();
    }
    endpoint_ = std::make_unique<tensor::Endpoint>(setup_.settings, listen);
  }
  greeted_by_ = greeting.directory();
  // A directory that has lost this member has forgotten its objects.
  const bool returns = !directory_.empty() && directory_ != greeted_by_;
  if (shelf_ && !returns) shelf_->drop_all();
  keep_in_touch(in_touch_at_);
  lease_ = from_seconds(std::clamp(greeting.lease(), kShortestTimeout, kLongestTimeout));
  orders_obeyed_ = 0;

  proto::ToDirectory message;
  message.mutable_join()->set_capacity(setup_.capacity);
  message.mutable_join()->set_returns(returns);
  send(message);
  if (shelf_) {
    rekey(kFirstRound);
    send_records(shelf_->records());
    // Only now, or a put could take the place of a record that has yet to come.
    report_fence();
  }
  asked_at_ = Clock::now();
  message.set_ready(true);
  send(message);
}

void Membership::send_records(const std::map<uint64_t, proto::Record>& records) {
  for (auto next = records.begin(); next != records.end();) {
    proto::ToDirectory message;
    for (size_t count = 0; count < kMaxKeysInMessage && next != records.end(); ++count) {
      *message.mutable_records()->add_records() = (next++)->second;
    }
    send(message);
  }
}

void Membership::obey(const proto::ToMember::Orders& orders) {
  if (!shelf_) return;
  for (const proto::Order& order : orders.orders()) shelf_->obey(order);
  orders_obeyed_ += orders.orders_size();
  if (std::ranges::none_of(orders.orders(), &proto::Order::has_drop)) return;
  proto::ToDirectory message;
  message.set_obeyed(orders_obeyed_);
  send(message);
}

void Membership::rekey(uint64_t round) {
  if (!shelf_ || !endpoint_) return;
  proto::ToDirectory message;
  message.set_rekeyed(shelf_->rekey(*endpoint_));
  send(message);
  unfenced_round_ = round;
  const std::scoped_lock lock(mutex_);
  own_handle_ = message.rekeyed();
}

void Membership::report_fence() {
  if (!shelf_ || !unfenced_round_ || !shelf_->is_fenced(*endpoint_)) return;
  proto::ToDirectory message;
  message.set_fenced(*unfenced_round_);
  unfenced_round_.reset();
  send(message);
}

void Membership::take_segment(const proto::ToMember::Segment& segment) {
  Segment retired;
  const std::scoped_lock lock(mutex_);
  retired = std::exchange(segments_[segment.number()], {segment.handle(), std::nullopt});
  if (segment.handle().empty()) segments_.erase(segment.number());
}

void Membership::release_puts(const proto::Answer& answer) {
  if (!answer.has_reserved()) return;
  proto::Question question;
  question.set_kind(proto::Question::COMMIT);
  *question.mutable_versions() = answer.versions();
  question.mutable_outcomes()->Resize(answer.versions_size(), proto::Question::FAILED);
  send(asking(question, 0));
}

void Membership::keep_in_touch(Time proof) {
  if (shelf_ && Clock::now() - in_touch_at_ >= std::min(lease_, kHandover)) shelf_->drop_all();
  in_touch_at_ = std::max(in_touch_at_, proof);
}

void Membership::tick() {
  timer_.set(beat_interval(lease_), [this] { tick(); });
  const Time now = Clock::now();
  if (!connection_) {
    keep_in_touch(in_touch_at_);
  } else if (now - (is_joined_ ? in_touch_at_ : asked_at_) >= lease_) {
    if (shelf_) shelf_->drop_all();
    lose("this member's lease has lapsed");
  } else {
    proto::ToDirectory message;
    message.mutable_beat()->set_sent_at(now.time_since_epoch().count());
    send(message);
    report_fence();
  }
}

void Membership::lose(const std::string& why) {
  log(LogLevel::kInfo, "lost the store's directory: {}", why);
  connection_.reset();
  unfenced_round_.reset();
  std::unique_lock lock(mutex_);
  is_joined_ = false;
  trouble_ = why;
  const auto retired = std::exchange(segments_, {});
  lock.unlock();
  answers_.fail_all({XFER_PEER_FAILED, why});
  dial();
}

}  // namespace xfer::impl::store
