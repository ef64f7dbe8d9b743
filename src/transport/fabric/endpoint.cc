#include "transport/fabric/endpoint.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <sys/epoll.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/crypto.h"
#include "core/error.h"
#include "core/log.h"
#include "core/os/signal_handler_guard.h"

namespace xfer::impl {
namespace {

constexpr size_t kMaxAddress = 256;
constexpr size_t kCompletions = 8192;
/// The provider buffers the packets that find no receive. Each sender's credit bounds those.
constexpr size_t kReceives = 96;

/// FI_OPT_CUDA_API_PERMITTED, which the headers have from 1.18.
constexpr int kCudaApiPermitted = FI_OPT_FI_HMEM_P2P + 2;

/// How often the loop looks whether callers still poll.
constexpr Duration kBusyInterval = std::chrono::milliseconds(1);
/// Between its own polls, if the provider has nothing to sleep on. It grows with the time for which
/// nothing has happened, and so adds a few percent to a wait.
constexpr Duration kShortestInterval = std::chrono::microseconds(200);
constexpr Duration kLongestInterval = std::chrono::milliseconds(50);

/// Far more than it takes to read what a socket holds.
constexpr int kMaxPollsAtClose = 1000;

Address socket_address_of(const std::string& name) {
  return {reinterpret_cast<const sockaddr*>(name.data()), name.size()};
}

void* descriptor_of(const FabricEndpoint::Operation& operation) {
  return operation.buffer ? operation.buffer->registration->descriptor()
                          : operation.registration->descriptor();
}

}  // namespace

FabricCounters& FabricCounters::of_this_process() {
  static FabricCounters counters;
  return counters;
}

FabricEndpoint::Exposure::Exposure(std::shared_ptr<FabricEndpoint> endpoint,
                                   const BufferView& region, bool is_writable)
    : endpoint_(std::move(endpoint)), start_(region.data) {
  registration_.emplace(endpoint_->domain_, region,
                        FI_REMOTE_READ | (is_writable ? FI_REMOTE_WRITE : 0));
  const std::scoped_lock lock(endpoint_->mutex_);
  try {
    registration_->activate();
  } catch (...) {
    registration_.reset();
    throw;
  }
}

FabricEndpoint::Exposure::~Exposure() {
  const std::scoped_lock lock(endpoint_->mutex_);
  registration_.reset();
}

std::pair<uint64_t, uint64_t> FabricEndpoint::Exposure::address_and_key() const {
  const std::scoped_lock lock(endpoint_->mutex_);
  if (!endpoint_->endpoint_ || !registration_) return {};
  return {registration_->address_of(start_), registration_->key()};
}

std::unique_ptr<FabricEndpoint::Exposure> FabricEndpoint::expose(const BufferView& region,
                                                                 bool is_writable) {
  try {
    if (!domain_.may_register(region)) return nullptr;
    return std::make_unique<Exposure>(shared_from_this(), region, is_writable);
  } catch (const Error& error) {
    domain_.note_refusal(region, error);
    return nullptr;
  }
}

std::shared_ptr<FabricEndpoint> FabricEndpoint::open(const FabricRequest& request) {
  std::optional<Error> first_error;
  for (const FabricInfo& plain : find_providers(request)) {
    for (const FabricInfo& info :
         {request.wants_gpu_memory() ? find_variant_for_gpus(*plain) : nullptr, plain}) {
      try {
        if (!info) continue;
        const SignalHandlerGuard restored(kFabricSignals);
        auto endpoint = std::make_shared<FabricEndpoint>(info);
        ReleaseListener::add(endpoint);
        return endpoint;
      } catch (const Error& error) {
        const Error named = error.within("libfabric's provider " + describe(*info));
        log(LogLevel::kInfo, "passing over {}", named.what());
        if (!first_error) first_error = named;
      }
    }
  }
  throw first_error.value_or(Error(XFER_INTERNAL_ERROR, "no provider was tried"));
}

FabricEndpoint::FabricEndpoint(FabricInfo info) : domain_(std::move(info)) {
  start();
  loop_.start();
}

FabricEndpoint::~FabricEndpoint() {
  loop_.stop();
  fence();
}

void FabricEndpoint::start() try {
  const FabricLibrary& library = FabricLibrary::get();
  fi_info& info = domain_.info();
  fi_av_attr table{.type = info.domain_attr->av_type};
  open_object(peers_, "fi_av_open",
              [&](auto made) { return ::fi_av_open(domain_.get(), &table, made, nullptr); });
  open_object(completions_, "fi_cq_open", [&](auto made) {
    fi_cq_attr queue{.size = kCompletions, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    if (::fi_cq_open(domain_.get(), &queue, made, nullptr) == 0) {
      if (::fi_control(&(*made)->fid, FI_GETWAIT, &wait_descriptor_) != 0) wait_descriptor_ = -1;
      return 0;
    }
    queue.wait_obj = FI_WAIT_NONE;
    return ::fi_cq_open(domain_.get(), &queue, made, nullptr);
  });
  open_object(endpoint_, "fi_endpoint",
              [&](auto made) { return ::fi_endpoint(domain_.get(), &info, made, nullptr); });
  library.check(::fi_ep_bind(endpoint_.get(), &peers_->fid, 0), "fi_ep_bind");
  library.check(::fi_ep_bind(endpoint_.get(), &completions_->fid, FI_TRANSMIT | FI_RECV),
                "fi_ep_bind");
  // Memory from CUDA's virtual memory calls, as xfer_alloc's is, can be registered only so.
  const bool is_permitted = false;
  if ((info.caps & FI_HMEM) != 0 && info.fabric_attr->api_version >= FI_VERSION(1, 18) &&
      ::fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, kCudaApiPermitted, &is_permitted,
                  sizeof is_permitted) == -FI_EOPNOTSUPP) {
    domain_.disallow_gpu_memory();
  }
  library.check(::fi_enable(endpoint_.get()), "fi_enable");
  domain_.set_endpoint(endpoint_.get());

  while (unposted_.size() < std::min(kReceives, info.rx_attr->size)) {
    auto receive = std::make_shared<Operation>();
    receive->buffer = domain_.take_buffer(FabricDomain::kPacketBytes);
    unposted_.push_back(std::move(receive));
  }
  if (const ssize_t error = post_receives(); error != -FI_EAGAIN) library.check(error, "fi_recv");
  hand_over();
} catch (...) {
  close_endpoint();
  fence();
  throw;
}

void FabricEndpoint::close_endpoint() {
  // cxi does not close an endpoint while registrations are bound to it.
  domain_.set_endpoint(nullptr);
  endpoint_.reset();
}

void FabricEndpoint::prepare_sockets_for_close() {
  const Address own = socket_address_of(address());
  const auto is_reading = [&] {
    return std::ranges::any_of(in_flight_, [](const auto& each) { return each.second->is_read; });
  };
  if (is_reading()) {
    std::vector<Address> peers;
    peers.reserve(known_peers_.size());
    for (const auto& [name, peer] : known_peers_) {
      peers.push_back(socket_address_of(name.substr(0, own.size())));
    }
    end_input(own, peers);
    for (int i = 0; i < kMaxPollsAtClose && is_reading(); ++i) drain();
  }
  orphans_.note(own);
}

void FabricEndpoint::fence() {
  const auto clients = std::exchange(clients_, {});
  if (endpoint_ && (provider() == "tcp;ofi_rxm" || provider() == "net;ofi_rxm")) {
    prepare_sockets_for_close();
  }
  close_endpoint();
  if (wait_descriptor_ >= 0) poller_.disarm(std::exchange(wait_descriptor_, -1));
  is_asleep_ = false;
  completions_.reset();
  peers_.reset();
  known_peers_.clear();
  unposted_.clear();
  for (const auto& [context, operation] : std::exchange(in_flight_, {})) {
    operation->state = Connection::Completion::kFailed;
  }
  for (const auto& [id, client] : clients) client->on_fenced();
}

void FabricEndpoint::on_release(const BufferView& range) {
  const std::scoped_lock lock(mutex_);
  domain_.forget(range);
}

uint64_t FabricEndpoint::add_client(Client& client) {
  if (!endpoint_) {
    const SignalHandlerGuard restored(kFabricSignals);
    start();
  }
  return clients_.emplace(random_id(), &client).first->first;
}

std::string FabricEndpoint::address() const {
  std::string name(kMaxAddress, '\0');
  size_t length = name.size();
  FabricLibrary::get().check(::fi_getname(&endpoint_->fid, name.data(), &length), "fi_getname");
  name.resize(length);
  return name;
}

fi_addr_t FabricEndpoint::add_peer(std::string address) {
  address.resize(kMaxAddress);  // The provider reads as much as it expects.
  const auto known = known_peers_.find(address);
  if (known != known_peers_.end()) return known->second;
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  if (::fi_av_insert(peers_.get(), address.data(), 1, &peer, 0, nullptr) != 1) {
    fail(XFER_SYSTEM_ERROR, "{} does not take the peer's address", provider());
  }
  return known_peers_[address] = peer;
}

bool FabricEndpoint::track(ssize_t result, const std::shared_ptr<Operation>& operation) {
  wake_loop();
  if (result == 0) {
    in_flight_.emplace(operation.get(), operation);
  } else if (result == -FI_EAGAIN) {
    to_retry_.insert(operation->client);
  } else {
    log(LogLevel::kInfo, "{}: {}", name(),
        FabricLibrary::get().strerror(static_cast<int>(-result)));
    operation->state = Connection::Completion::kFailed;
  }
  return result != -FI_EAGAIN;
}

bool FabricEndpoint::send(fi_addr_t peer, size_t bytes,
                          const std::shared_ptr<Operation>& operation) {
  const iovec local{operation->buffer->data, bytes};
  void* descriptor = descriptor_of(*operation);
  const fi_msg message{&local, &descriptor, 1, peer, operation.get(), 0};
  return track(::fi_sendmsg(endpoint_.get(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE),
               operation);
}

bool FabricEndpoint::start_access(fi_addr_t peer, const RemoteAccess& access,
                                  const std::shared_ptr<Operation>& operation) {
  operation->is_read = !access.is_write;
  const iovec local{access.local.data, access.local.bytes};
  void* descriptor = descriptor_of(*operation);
  const fi_rma_iov remote{access.address, access.local.bytes, access.key};
  const fi_msg_rma message{&local, &descriptor, 1, peer, &remote, 1, operation.get(), 0};
  return track(access.is_write
                   ? ::fi_writemsg(endpoint_.get(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                   : ::fi_readmsg(endpoint_.get(), &message, FI_COMPLETION),
               operation);
}

ssize_t FabricEndpoint::post_receives() {
  for (; !unposted_.empty(); unposted_.pop_back()) {
    const std::shared_ptr<Operation>& receive = unposted_.back();
    const ssize_t error =
        ::fi_recv(endpoint_.get(), receive->buffer->data, FabricDomain::kPacketBytes,
                  descriptor_of(*receive), FI_ADDR_UNSPEC, receive.get());
    if (error != 0) return error;
    in_flight_.emplace(receive.get(), receive);
  }
  return 0;
}

void FabricEndpoint::poll() {
  callers_poll_ = true;
  // What a caller does here can leave work that the descriptor does not show.
  if (drain() || (is_asleep_ && !may_sleep())) wake_loop();
}

void FabricEndpoint::poll_until_idle() {
  while (drain()) {
  }
  wake_loop();
}

void FabricEndpoint::wake_loop() {
  if (std::exchange(is_asleep_, false)) loop_.post(serve_);
}

bool FabricEndpoint::may_sleep() {
  if (wait_descriptor_ < 0 || !to_retry_.empty() || !unposted_.empty()) return false;
  fid* queue = &completions_->fid;
  return ::fi_trywait(domain_.fabric(), &queue, 1) == FI_SUCCESS;
}

bool FabricEndpoint::drain() {
  if (!endpoint_) return false;
  std::array<fi_cq_msg_entry, 32> entries;
  for (bool any = false;; any = true) {
    const ssize_t count = ::fi_cq_read(completions_.get(), entries.data(), entries.size());
    for (ssize_t i = 0; i < count; ++i) complete(entries[i].op_context, entries[i].len, false);
    post_receives();
    if (count == -FI_EAVAIL) {
      fi_cq_err_entry error{};
      if (::fi_cq_readerr(completions_.get(), &error, 0) <= 0) return any;
      log(LogLevel::kDebug, "{}: {}", name(), FabricLibrary::get().strerror(error.err));
      complete(error.op_context, 0, true);
    } else if (std::cmp_less(count, entries.size())) {
      return any || count > 0;
    }
  }
}

void FabricEndpoint::complete(void* context, size_t bytes, bool has_failed) {
  auto node = in_flight_.extract(context);
  if (!node) return;
  Operation& operation = *node.mapped();
  uint64_t id = operation.client;
  const bool is_packet = id == 0 && bytes >= sizeof id && bytes <= FabricDomain::kPacketBytes;
  if (is_packet) std::memcpy(&id, operation.buffer->data, sizeof id);
  operation.state = has_failed ? Connection::Completion::kFailed : Connection::Completion::kDone;
  if (const auto found = clients_.find(id); found != clients_.end()) {
    is_packet ? found->second->on_packet({operation.buffer->data, bytes})
              : found->second->on_completion();
  }
  if (operation.client == 0) unposted_.push_back(std::move(node.mapped()));
}

void FabricEndpoint::hand_over() {
  callers_poll_ = false;
  interval_ = {};
  if (!is_asleep_) loop_.post(serve_);
}

void FabricEndpoint::serve() {
  const std::scoped_lock lock(mutex_);
  if (!endpoint_) return;
  const bool is_active = drain() || callers_poll_ || !to_retry_.empty();
  interval_ = std::clamp(is_active ? Duration() : interval_ + (interval_ / 16), kShortestInterval,
                         kLongestInterval);
  timer_.set(callers_poll_ ? kBusyInterval : interval_, serve_);
  for (const uint64_t id : std::exchange(to_retry_, {})) {
    if (const auto found = clients_.find(id); found != clients_.end()) found->second->on_retry();
  }
  is_asleep_ = !std::exchange(callers_poll_, false) && may_sleep();
  if (!is_asleep_) return;
  poller_.arm(wait_descriptor_, EPOLLIN, serve_);
  timer_.cancel();
}

}  // namespace xfer::impl
