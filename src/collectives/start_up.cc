#include "collectives/start_up.h"

#include <vector>

#include "bootstrap/rank_profile.h"
#include "core/log.h"
#include "core/text.h"
#include "transport/shm/shm_transport.h"

namespace xfer::impl {
namespace {

struct Card {
  RankProfile profile;
  ShmAddress address;
};

Communicator::Setup settle(int rank, int size, const Settings& settings) {
  // All ranks are on one host, so a rank is its own local rank.
  const int device = settings.device_id.value_or(rank % device_count());
  find_device(device);
  return {rank, size, device, settings, Budget(settings, size), Kernels(settings.simd)};
}

std::unique_ptr<Memory> make_control_block(const Communicator::Setup& setup) {
  const size_t bytes = ControlBlock::bytes(setup.size, setup.settings.staging_size);
  std::unique_ptr<Memory> memory = find_device(XFER_HOST).reserve(bytes);
  memory->commit(0, bytes);
  return memory;
}

}  // namespace

std::unique_ptr<Communicator> start_communicator(Rendezvous rendezvous, const Config& config,
                                                 const std::function<void()>& check_arguments,
                                                 bool crowded) {
  const int rank = rendezvous.rank();
  std::unique_ptr<Communicator::Setup> setup;
  std::unique_ptr<Memory> control;
  std::unique_ptr<ShmHandshake> handshake;

  std::vector<RankProfile> profiles;
  std::vector<ShmAddress> addresses;
  for (const Card& card : rendezvous.gather<Card>([&] {
         const Settings settings = config.resolve();
         rendezvous.set_timeout(settings.timeout);
         check_arguments();
         config.apply_to_process();
         setup = std::make_unique<Communicator::Setup>(settle(rank, rendezvous.size(), settings));
         control = make_control_block(*setup);
         handshake = std::make_unique<ShmHandshake>(rank, setup->size, settings.timeout);
         return Card{RankProfile::of_this_process(settings), handshake->address()};
       })) {
    profiles.push_back(card.profile);
    addresses.push_back(card.address);
  }
  require_compatible(profiles);
  setup->crowded = crowded || are_crowded(profiles);

  rendezvous.agree([&] { handshake->dial(addresses); });

  std::unique_ptr<Communicator> communicator;
  rendezvous.agree([&] {
    // Dropped here even on failure: its closing sockets release the peers.
    std::vector<ShmLink> links = std::exchange(handshake, nullptr)->exchange(*control);
    communicator = std::make_unique<Communicator>(*setup, [&](Transport::Listener& listener) {
      return std::make_unique<ShmTransport>(rank, std::move(control), std::move(links), listener);
    });
  });
  log(LogLevel::kInfo, "rank {} of {}: shared memory, {} of staging, {} kernels, {}", rank,
      setup->size, format_size(setup->settings.staging_size), name_of(setup->kernels.level()),
      find_device(setup->device).name());
  return communicator;
}

}  // namespace xfer::impl
