#include "status.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <deque>
#include <fstream>
#include <future>
#include <map>

#include "core/error.h"
#include "core/sizes.h"
#include "core/text.h"
#include "membership/membership.pb.h"
#include "membership/status_server.h"
#include "net/message_socket.h"

namespace xfer::tools {
namespace {

using namespace impl;
using Report = wire::StatusReport::Communicator;

constexpr size_t kMaxReport = 256 * kMiB;
constexpr int kMostKnown = 256;
constexpr Duration kHandshakeTime = std::chrono::seconds(1);
/// A status server takes up to a second for each communicator.
constexpr Duration kReportTime = std::chrono::seconds(30);

/// Returns the socket names of this user's status servers, each with its process id.
std::map<std::string, int> find_servers() {
  const std::string prefix = fmt::format(" @{}{}-", kStatusSocketPrefix, ::geteuid());
  std::map<std::string, int> servers;
  std::ifstream table("/proc/net/unix");
  for (std::string line; std::getline(table, line);) {
    const size_t at = line.find(prefix);
    if (at == std::string::npos) continue;
    int pid = 0;
    std::from_chars(line.data() + at + prefix.size(), line.data() + line.size(), pid);
    servers[line.substr(at + 2)] = pid;
  }
  return servers;
}

/// Collects the reports of status servers. It dials all at once, since a stopped process never
/// answers. It then queries one at a time, so that each communicator is reported once.
class StatusClient {
 public:
  explicit StatusClient(const std::map<std::string, int>& servers) : timer_(loop_) {
    for (const auto& [name, pid] : servers) {
      Server& server = servers_.emplace_back(Server{pid});
      server.connection = std::make_unique<MessageSocket>(
          loop_, Address::local(name), Credentials{},
          MessageSocket::Events{
              [this, &server] { queue(server); },
              [this, &server](const std::string& bytes) { on_report(server, bytes); },
              [this, &server](const CloseReason&) { finish(server); }, kMaxReport});
    }
    query_next();
    loop_.start();
    done_.get_future().wait();
    loop_.stop();
  }

  const std::vector<Report>& reports() const { return reports_; }

  std::vector<int> silent_processes() const {
    std::vector<int> pids;
    for (const Server& server : servers_) {
      if (!server.has_answered) pids.push_back(server.pid);
    }
    return pids;
  }

 private:
  struct Server {
    int pid;
    std::unique_ptr<MessageSocket> connection;
    bool has_answered = false;
  };

  void queue(Server& server) {
    queue_.push_back(&server);
    if (queue_.size() == 1) query_next();
  }

  void on_report(Server& server, const std::string& bytes) {
    wire::StatusReport report;
    server.has_answered = report.ParseFromString(bytes);
    for (const Report& each : report.communicators()) {
      if (std::ranges::find(reports_, each.id(), &Report::id) != reports_.end()) continue;
      reports_.push_back(each);
      if (request_.known_size() < kMostKnown) request_.add_known(each.id());
    }
    finish(server);
  }

  void finish(Server& server) {
    server.connection.reset();
    const bool was_queried = queue_.empty() || queue_.front() == &server;
    std::erase(queue_, &server);
    if (was_queried) query_next();
  }

  void query_next() {
    if (!queue_.empty()) {
      queue_.front()->connection->send(request_.SerializeAsString());
      timer_.set(kReportTime, [this] { finish(*queue_.front()); });
      return;
    }
    const bool is_any_left = std::ranges::any_of(
        servers_, [](const Server& server) { return server.connection != nullptr; });
    timer_.set(is_any_left ? kHandshakeTime : Duration(), [this] {
      for (Server& server : servers_) server.connection.reset();
      done_.set_value();
    });
  }

  EventLoop loop_;
  Timer timer_;
  std::deque<Server> servers_;
  std::deque<Server*> queue_;
  wire::StatusRequest request_;
  std::vector<Report> reports_;
  std::promise<void> done_;
};

/// Names and reasons come from other hosts, and must not send control codes to the terminal.
std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char each) { return each < ' ' || each > '~'; }, '?');
  return text;
}

void print(const Report& report) {
  fmt::print("communicator {}, epoch {}: {} rank{}, as rank {} sees it\n", printable(report.id()),
             report.epoch(), report.ranks_size(), report.ranks_size() == 1 ? "" : "s",
             report.reporter());
  if (!report.failure().empty()) fmt::print("  failed: {}\n", printable(report.failure()));
  if (!report.late().empty()) {
    fmt::print("  not yet at {}: {}\n", printable(report.latest_call()),
               format_ranks({report.late().data(), static_cast<size_t>(report.late_size())}));
  }
  size_t width = 4;
  for (const auto& row : report.ranks()) width = std::max(width, row.host().size());
  fmt::print("  {:>5}  {:<{}}  {:>7}\n", "rank", "host", width, "pid");
  for (int rank = 0; const auto& row : report.ranks()) {
    fmt::print("  {:>5}  {:<{}}  {:>7}  {}\n", rank++, printable(row.host()), width, row.pid(),
               printable(row.activity()));
  }
}

}  // namespace

void print_status(std::optional<int> pid) {
  std::map<std::string, int> servers = find_servers();
  if (pid) std::erase_if(servers, [&](const auto& server) { return server.second != *pid; });
  if (servers.empty()) {
    fail(XFER_INVALID_ARGUMENT, "{} has a communicator; ask on a host of the job, as its user",
         pid ? fmt::format("no process {} of this user", *pid) : "no process of this user here");
  }
  const StatusClient client(servers);
  for (const Report& report : client.reports()) {
    if (&report != client.reports().data()) fmt::print("\n");
    print(report);
  }
  for (const int silent : client.silent_processes()) {
    fmt::print("process {} does not answer; it may be stopped\n", silent);
  }
  if (client.reports().empty()) fail(XFER_TIMED_OUT, "no process has answered");
}

}  // namespace xfer::tools
