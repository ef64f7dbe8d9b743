#include "collectives/status_desk.h"

#include <unistd.h>

#include <mutex>
#include <vector>

#include "bootstrap/acceptor.h"
#include "bootstrap/secrets.h"
#include "bootstrap/sockets.h"
#include "collectives/status_report.h"
#include "core/log.h"

namespace xfer::impl {

class StatusDesk {
 public:
  StatusDesk() : acceptor_(loop_, {}, std::bind_front(&StatusDesk::answer, this)) {
    acceptor_.listen(bind_socket(Address::local(
        fmt::format("{}{}-{}-{}", kStatusDeskPrefix, ::geteuid(), ::getpid(), random_name()))));
    loop_.start("xfer-status");
  }
  StatusDesk(const StatusDesk&) = delete;
  StatusDesk& operator=(const StatusDesk&) = delete;
  ~StatusDesk() { loop_.stop(); }

  static std::shared_ptr<StatusDesk> of_this_process() {
    struct Current {
      std::mutex& mutex = make_fork_safe_mutex();
      std::weak_ptr<StatusDesk> desk;
    };
    static auto* const current = new Current;
    {
      const std::scoped_lock lock(current->mutex);
      auto desk = current->desk.lock();
      if (desk && !desk->birthplace_.inherited()) return desk;
    }
    // Not under the lock, as descriptors take another of its kind. Two desks do no harm.
    auto desk = std::make_shared<StatusDesk>();
    const std::scoped_lock lock(current->mutex);
    current->desk = desk;
    return desk;
  }

  void add(Communicator& communicator) {
    const std::scoped_lock lock(mutex_);
    communicators_.push_back(&communicator);
  }

  void remove(Communicator& communicator) {
    const std::scoped_lock lock(mutex_);
    std::erase(communicators_, &communicator);
  }

 private:
  static constexpr size_t kMostAskers = 8;

  void answer(std::unique_ptr<Connection> connection, const std::string& message) {
    wire::StatusRequest request;
    if (!request.ParseFromString(message)) return;
    wire::StatusReport report;
    {
      const std::scoped_lock lock(mutex_);
      for (Communicator* const each : communicators_) {
        if (std::ranges::count(request.known(), each->id()) == 0) {
          *report.add_communicators() = report_on(*each);
        }
      }
    }
    // A long report needs its connection until it has been read.
    if (askers_.size() == kMostAskers) askers_.pop_front();
    const auto asker = askers_.insert(askers_.end(), std::move(connection));
    (*asker)->set_events({nullptr, [](const std::string&) {},
                          [this, asker](const Closing&) { askers_.erase(asker); }});
    (*asker)->send(report.SerializeAsString());
  }

  Birthplace birthplace_;
  EventLoop loop_;
  Acceptor acceptor_;
  std::list<std::unique_ptr<Connection>> askers_;
  std::mutex mutex_;
  std::vector<Communicator*> communicators_;
};

StatusEntry::StatusEntry(Communicator& communicator) : communicator_(communicator) {
  try {
    desk_ = StatusDesk::of_this_process();
    desk_->add(communicator);
  } catch (...) {
    log(LogLevel::kInfo, "xfer status will not see this process: {}", Error::current().what());
  }
}

StatusEntry::~StatusEntry() {
  if (desk_) desk_->remove(communicator_);
}

}  // namespace xfer::impl
