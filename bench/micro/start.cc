// What start-up costs as the ranks grow.
//
//   xfer-bench-start ranks N [PER_HOST]   N processes, on this host or told to be on several
//   xfer-bench-start meeting N            the rendezvous alone, with threads for ranks, 8 to a host

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <xfer/xfer.hpp>

#include "bootstrap/bootstrap_group.h"
#include "bootstrap/peer_info.h"
#include "bootstrap/rendezvous/client.h"
#include "comm/comm.pb.h"
#include "core/crypto.h"
#include "net/sockets.h"
#include "transport/transport.pb.h"

namespace {

using namespace xfer::impl;

double mebibytes(double bytes) { return bytes / (1 << 20); }

/// A line of /proc/self/smaps_rollup.
double resident_bytes(const std::string& kind) {
  std::ifstream lines("/proc/self/smaps_rollup");
  double kibibytes = 0;
  for (std::string word; lines >> word;) {
    if (word == kind + ":" && lines >> kibibytes) break;
  }
  return kibibytes * 1024;
}

struct Cost {
  double seconds;
  double descriptors;
  double private_bytes;
  double shared_bytes;
};

Cost run_rank(int rank, int size, int per_host, Time start) {
  const double before = resident_bytes("Anonymous");
  xfer::Communicator comm = xfer::init({{"rank", std::to_string(rank)},
                                        {"world_size", std::to_string(size)},
                                        {"host_id", fmt::format("host-{}", rank / per_host)}});
  const double seconds = to_seconds(Clock::now() - start);
  // Measure only after the barrier, so as not to slow the ranks that are still starting.
  comm.barrier();
  const auto listed = std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  const Cost cost{seconds, static_cast<double>(listed - 1), resident_bytes("Anonymous") - before,
                  resident_bytes("Pss_Shmem")};
  comm.barrier();
  return cost;
}

void start_ranks(int size, int per_host) {
  void* const shared = ::mmap(nullptr, size * sizeof(Cost), PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) fail_errno("mmap");
  const std::span costs(static_cast<Cost*>(shared), size);
  // This gives the job its own rendezvous address.
  ::setenv("TORCHELASTIC_RUN_ID", random_name().c_str(), 1);
  const Time start = Clock::now();
  for (int rank = 0; rank < size; ++rank) {
    const pid_t pid = ::fork();
    if (pid < 0) fail_errno("fork");
    if (pid > 0) continue;
    costs[rank] = run_rank(rank, size, per_host, start);
    ::_exit(0);
  }
  bool is_well = true;
  for (int status = 0; ::wait(&status) > 0;) is_well = is_well && status == 0;
  if (!is_well) throw std::runtime_error("a rank has failed");
  const auto most = [&](double Cost::* field) { return std::ranges::max(costs, {}, field).*field; };
  fmt::print(
      "{} ranks, {} to a host: all started after {:.2f} s, and had ended after {:.2f} s\n"
      "the most for a rank: {} descriptors, {:.2f} MiB private, {:.1f} MiB shared\n",
      size, per_host, most(&Cost::seconds), to_seconds(Clock::now() - start),
      most(&Cost::descriptors), mebibytes(most(&Cost::private_bytes)),
      mebibytes(most(&Cost::shared_bytes)));
}

/// The steps of a start-up across hosts, with realistic messages.
void take_steps(BootstrapGroup& group, const Settings& settings) {
  constexpr int kPerHost = 8;
  const int rank = group.rank();
  const int host = rank / kPerHost;
  group.gather<wire::PeerInfo>([&] {
    group.apply_settings(settings);
    wire::PeerInfo info = local_peer_info(rank, settings);
    info.set_host_name(fmt::format("node-{:04}", host));
    info.set_local_name("xfer-" + random_name());
    return info;
  });
  group.gather<wire::ShmDomain>([&] {
    wire::ShmDomain domain;
    domain.set_first_rank(host * kPerHost);
    return domain;
  });
  group.gather<wire::NetworkContact>([&] {
    wire::NetworkContact contact;
    contact.add_addresses(fmt::format("10.0.{}.{}:{}", host / 256, host % 256, 40000 + rank));
    return contact;
  });
  group.agree([] {});
}

void time_rendezvous(int size) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
  const Settings settings = Config().resolve();
  const Credentials credentials{random_bytes(kSecretBytes)};
  RendezvousServer::ListenSockets listeners;
  listeners.now.push_back(bind_socket(resolve({"127.0.0.1", 0}).front()));
  const Address listener = Address::of_socket(listeners.now.front().get());
  RendezvousServer server(std::move(listeners), credentials, settings.timeout);

  std::vector<std::future<uint64_t>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] {
      RendezvousClient::Options options{{listener}, credentials, 0};
      options.relay_timeout = settings.timeout;  // The ranks take turns on this host's cores.
      auto owned = std::make_unique<RendezvousClient>(rank, size, std::move(options));
      RendezvousClient& client = *owned;
      BootstrapGroup group(rank, size, std::move(owned));
      take_steps(group, settings);
      return client.bytes_sent();
    }));
  }
  std::vector<uint64_t> sent(size);
  std::ranges::transform(ranks, sent.begin(), &std::future<uint64_t>::get);
  fmt::print("{} ranks: rank 0 and its point sent {} bytes, and the busiest other rank {}\n", size,
             server.bytes_sent() + sent.front(), std::ranges::max(std::span(sent).subspan(1)));
}

void run(std::span<char*> words) {
  const std::string_view mode = words.empty() ? "" : words[0];
  const int size = words.size() > 1 ? std::stoi(words[1]) : 0;
  const int per_host = words.size() > 2 ? std::stoi(words[2]) : size;
  if (mode == "ranks" && size > 0 && per_host > 0) {
    start_ranks(size, per_host);
  } else if (mode == "meeting" && size > 1) {
    time_rendezvous(size);
  } else {
    throw std::invalid_argument("give it `ranks N [PER_HOST]`, or `meeting N`");
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run(std::span(argv, argc).subspan(1));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "xfer-bench-start: %s\n", error.what());
    return 1;
  }
}
