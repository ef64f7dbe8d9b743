#include "metrics_server.h"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <deque>
#include <thread>

#include "core/error.h"
#include "net/address.h"

namespace xfer::tools {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

/// The oldest connection is closed for one more, so idle clients cannot keep a scraper out.
constexpr size_t kMaxConnections = 64;
constexpr std::chrono::seconds kRequestTimeout{10};
constexpr std::chrono::milliseconds kAcceptPause{100};

/// One request and its response. The parser refuses a body, and a header of over 8 KiB.
struct Exchange : std::enable_shared_from_this<Exchange> {
  explicit Exchange(tcp::socket accepted)
      : socket(std::move(accepted)), timer(socket.get_executor(), kRequestTimeout) {}

  void start(const std::function<std::string()>& metrics) {
    timer.async_wait([weak = weak_from_this()](error_code /*cancelled*/) {
      if (const auto self = weak.lock()) self->close();
    });
    http::async_read(socket, buffer, request,
                     [self = shared_from_this(), &metrics](error_code error, size_t /*bytes*/) {
                       if (!error) self->respond(metrics);
                     });
  }

  void respond(const std::function<std::string()>& metrics) {
    response.version(request.version());
    response.keep_alive(false);
    response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
    if (request.target().substr(0, request.target().find('?')) != "/metrics") {
      response.result(http::status::not_found);
      response.body() = "The metrics are at /metrics.\n";
    } else if (request.method() != http::verb::get) {
      response.result(http::status::method_not_allowed);
      response.set(http::field::allow, "GET");
    } else {
      response.body() = metrics();
    }
    response.prepare_payload();
    http::async_write(socket, response,
                      [self = shared_from_this()](error_code /*error*/, size_t /*bytes*/) {});
  }

  void close() {
    error_code ignored;
    std::ignore = socket.close(ignored);
  }

  tcp::socket socket;
  asio::steady_timer timer;
  boost::beast::flat_buffer buffer;
  http::request<http::empty_body> request;
  http::response<http::string_body> response;
};

}  // namespace

struct MetricsServer::State {
  void accept() {
    acceptor.async_accept([this](error_code error, tcp::socket socket) {
      if (!error) start(std::move(socket));
      // An error, such as a lack of descriptors, would come again at once.
      pause.expires_after(error ? kAcceptPause : std::chrono::milliseconds());
      pause.async_wait([this](error_code /*cancelled*/) { accept(); });
    });
  }

  void start(tcp::socket socket) {
    std::erase_if(exchanges, [](const auto& each) { return each.expired(); });
    if (exchanges.size() == kMaxConnections) {
      exchanges.front().lock()->close();
      exchanges.pop_front();
    }
    const auto exchange = std::make_shared<Exchange>(std::move(socket));
    exchanges.push_back(exchange);
    exchange->start(metrics);
  }

  std::function<std::string()> metrics;
  asio::io_context context;
  tcp::acceptor acceptor{context};
  asio::steady_timer pause{context};
  std::deque<std::weak_ptr<Exchange>> exchanges;
  std::thread thread;
};

MetricsServer::MetricsServer(const impl::HostPort& host_port, std::function<std::string()> metrics)
    : host_port_(host_port), state_(std::make_unique<State>()) {
  state_->metrics = std::move(metrics);
  const auto address = asio::ip::make_address(impl::resolve(host_port).front().host());
  try {
    state_->acceptor = tcp::acceptor(state_->context, {address, host_port.port});
  } catch (const boost::system::system_error& error) {
    impl::fail(XFER_SYSTEM_ERROR, "cannot serve metrics at {}: {}", host_port.text(),
               error.code().message());
  }
  host_port_.port = state_->acceptor.local_endpoint().port();
  state_->accept();
  state_->thread = std::thread([this] { state_->context.run(); });
}

MetricsServer::~MetricsServer() {
  state_->context.stop();
  state_->thread.join();
}

}  // namespace xfer::tools
