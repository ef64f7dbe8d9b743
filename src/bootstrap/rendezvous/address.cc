#include "bootstrap/rendezvous/address.h"

#include <unistd.h>

#include <thread>

#include "config/job_name.h"
#include "core/crypto.h"
#include "core/error.h"
#include "core/interrupt.h"
#include "core/log.h"
#include "net/sockets.h"

namespace xfer::impl {
namespace {

std::optional<Address> as_loopback(const HostPort& host_port) {
  const auto address = Address::numeric(
      host_port.host == "localhost" ? HostPort{"127.0.0.1", host_port.port} : host_port);
  return address && address->is_loopback() ? address : std::nullopt;
}

Address local_address(const std::string& job) {
  return Address::local(
      fmt::format("xfer-{}-{}", ::geteuid(), to_hex(hmac("job", job).substr(0, 8))));
}

std::optional<HostPort> address_in_file(const JobFile* file) {
  return file != nullptr ? file->rendezvous_host() : std::nullopt;
}

bool uses_local_socket(const JobFile* file, const LaunchEnv& launch, int size,
                       const Settings& settings) {
  if (settings.rendezvous) return false;
  const size_t hosts = file != nullptr ? file->hosts.size() : 0;
  if (hosts == 1 || (hosts == 0 && launch.local_size == size)) return true;
  if (address_in_file(file)) return false;
  if (launch.rendezvous) return as_loopback(*launch.rendezvous).has_value();
  return hosts == 0 && launch.local_size.value_or(size) >= size;
}

}  // namespace

RendezvousAddress::RendezvousAddress(const JobFile* file, const LaunchEnv& launch, int size,
                                     const Settings& settings)
    : file_(file), credentials_{settings.token} {
  if (uses_local_socket(file, launch, size, settings)) {
    const std::optional<std::string> name = local_job_name(file, launch, size, settings);
    if (!name) {
      fail(XFER_INVALID_ARGUMENT,
           "nothing tells this job from others on the host, so their ranks could mix; set "
           "XFER_RENDEZVOUS=127.0.0.1:PORT for all its processes, with a port that no other job "
           "uses, or an XFER_TOKEN of its own");
    }
    address_ = local_address(*name);
    return;
  }
  std::optional<HostPort> host_port = settings.rendezvous;
  if (!host_port) host_port = address_in_file(file);
  if (!host_port) host_port = launch.rendezvous;
  if (const JobFile::Host* const first = file != nullptr ? file->host_of(0) : nullptr;
      !host_port && first != nullptr) {
    fail(XFER_INVALID_ARGUMENT,
         "{} has {} hosts, and no address for '{}', the host of rank 0; set "
         "XFER_RENDEZVOUS=HOST:{} on all ranks, where HOST is that host's name or IP address",
         file->path, file->hosts.size(), first->name, kDefaultPort);
  }
  if (!host_port) {
    fail(XFER_INVALID_ARGUMENT,
         "the ranks are on several hosts, and nothing says where they meet; set XFER_RENDEZVOUS "
         "to HOST:PORT of rank 0");
  }
  host_port_ = *host_port;
  address_ = as_loopback(host_port_);
  credentials_ = credentials_at(address_.has_value(), settings,
                                "the ranks meet at " + host_port_.text(), "all ranks");
}

bool RendezvousAddress::is_unnamed(const JobFile* file, const LaunchEnv& launch, int size,
                                   const Settings& settings) {
  return uses_local_socket(file, launch, size, settings) &&
         !local_job_name(file, launch, size, settings);
}

RendezvousAddress::ListenSocket RendezvousAddress::open() const {
  if (address_) return {bind_socket(*address_), *address_};
  if (const auto address = Address::numeric(host_port_)) {
    try {
      return {bind_socket(*address), *address};
    } catch (const Error& error) {
      log(LogLevel::kInfo, "{}; listening on all interfaces, for an address that is translated",
          error.what());
    }
  }
  // A name is not resolved here, since a host often resolves its own name to loopback.
  Address any = Address::numeric({"::", host_port_.port}).value_or(Address());
  if (!open_socket(any)) any = Address::numeric({"0.0.0.0", host_port_.port}).value_or(any);
  return {bind_socket(any), resolve({"127.0.0.1", host_port_.port}).front()};
}

std::vector<Address> RendezvousAddress::find(Duration timeout) const {
  if (address_) return {*address_};
  // A container's name may resolve only once the container runs.
  const Time deadline = Clock::now() + timeout;
  for (bool warned = false;; warned = true) {
    try {
      return resolve(host_port_);
    } catch (const Error& error) {
      if (Clock::now() >= deadline) throw error.within("finding rank 0");
      if (!warned) log(LogLevel::kWarn, "still trying to find rank 0: {}", error.what());
    }
    caller::check_interrupt();
    std::this_thread::sleep_for(std::min<Duration>(std::chrono::seconds(1), timeout));
  }
}

std::vector<Address> RendezvousAddress::find_on_other_hosts() const {
  std::vector<Address> addresses;
  if (address_ || file_ == nullptr) return addresses;
  for (const JobFile::Host& host : file_->hosts) {
    if (host.address.empty() || host.address == host_port_.host) continue;
    try {
      addresses.push_back(resolve({host.address, host_port_.port}).front());
    } catch (const Error& error) {
      log(LogLevel::kInfo, "passing over host {}: {}", host.name, error.what());
    }
  }
  return addresses;
}

}  // namespace xfer::impl
