#include "membership/status_server.h"

#include <unistd.h>

#include <map>
#include <mutex>
#include <vector>

#include "core/crypto.h"
#include "core/log.h"
#include "core/os/process_singleton.h"
#include "net/acceptor.h"
#include "net/sockets.h"
#include "transport/worker/worker.h"

namespace xfer::impl {

/// Answers `xfer status` for all the communicators of this process.
class StatusServer : public std::enable_shared_from_this<StatusServer> {
 public:
  StatusServer() : acceptor_(loop_, {}, std::bind_front(&StatusServer::on_request, this)) {
    acceptor_.listen(bind_socket(Address::local(
        fmt::format("{}{}-{}-{}", kStatusSocketPrefix, ::geteuid(), ::getpid(), random_name()))));
    loop_.start();
  }
  StatusServer(const StatusServer&) = delete;
  StatusServer& operator=(const StatusServer&) = delete;
  ~StatusServer() { loop_.stop(); }

  void add(const StatusRegistration& communicator) {
    const std::scoped_lock lock(mutex_);
    communicators_.push_back(&communicator);
  }

  void remove(const StatusRegistration& communicator) {
    const std::scoped_lock lock(mutex_);
    std::erase(communicators_, &communicator);
  }

 private:
  static constexpr size_t kMaxClients = 8;

  void on_request(std::unique_ptr<MessageSocket> connection, const std::string& message) {
    wire::StatusRequest request;
    const std::shared_ptr<StatusServer> self = weak_from_this().lock();
    if (!self || !request.ParseFromString(message)) return;
    // A long report needs its connection until it has been read.
    if (clients_.size() == kMaxClients) clients_.erase(clients_.begin());
    const uint64_t client = ++last_client_;
    connection->set_events({nullptr, [](const std::string&) {},
                            [this, client](const CloseReason&) { clients_.erase(client); }});
    clients_[client] = std::move(connection);
    // A report asks the ranks on other hosts, whose answers come through this loop.
    worker_->run_callback([self, client, request] { self->reply(client, request); },
                          CallbackThreads::Length::kLong);
  }

  void reply(uint64_t client, const wire::StatusRequest& request) try {
    wire::StatusReport report;
    const std::scoped_lock lock(mutex_);
    for (const StatusRegistration* const each : communicators_) {
      if (std::ranges::count(request.known(), each->id_) == 0) {
        *report.add_communicators() = each->report_();
      }
    }
    loop_.post([this, client, bytes = report.SerializeAsString()] {
      if (const auto found = clients_.find(client); found != clients_.end())
        found->second->send(bytes);
    });
  } catch (...) {
    log(LogLevel::kInfo, "answering xfer status: {}", Error::current().what());
  }

  std::shared_ptr<Worker> worker_ = Worker::of_this_process();
  EventLoop loop_;
  Acceptor acceptor_;
  std::map<uint64_t, std::unique_ptr<MessageSocket>> clients_;
  uint64_t last_client_ = 0;
  std::mutex mutex_;
  std::vector<const StatusRegistration*> communicators_;
};

StatusRegistration::StatusRegistration(std::string id, Report report)
    : id_(std::move(id)), report_(std::move(report)) {
  try {
    server_ = process_singleton<StatusServer>();
    server_->add(*this);
  } catch (...) {
    log(LogLevel::kInfo, "xfer status will not see this process: {}", Error::current().what());
  }
}

StatusRegistration::~StatusRegistration() {
  if (server_) server_->remove(*this);
}

}  // namespace xfer::impl
