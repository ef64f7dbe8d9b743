#include "transport/fabric/nic_affinity.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "core/crypto.h"

namespace xfer::impl {
namespace {

using testing::ElementsAre;

/// A host with two sockets. The first has two PCI switches, of which one has two NICs.
class NicAffinity : public testing::Test {
 protected:
  void SetUp() override {
    add("pci0/switch0/port0/gpu0", 0);
    add("pci0/switch0/port1/nic0", 0);
    add("pci0/switch0/port2/nic1", 0);
    add("pci0/switch1/port0/gpu1", 0);
    add("pci0/switch1/port1/nic2", 0);
    add("pci1/nic3", 1);
    add("pci2/gpu2", 1);
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  void add(const std::filesystem::path& device, int numa_node) const {
    std::filesystem::create_directories(root / device);
    std::filesystem::create_directories(root / "devices");
    std::filesystem::create_directory_symlink(root / device, root / "devices" / device.filename());
    std::ofstream(root / device / "numa_node") << numa_node;
  }

  std::vector<std::string> order_for(const std::string& gpu, int local_rank) const {
    const std::vector<Nic> nics = {{"d", "nic3"}, {"a", "nic0"}, {"b", "nic1"}, {"c", "nic2"}};
    return rank_nics(nics, gpu, local_rank, root / "devices");
  }

  std::filesystem::path root = std::filesystem::temp_directory_path() / random_name();
};

TEST_F(NicAffinity, PrefersTheGpusSwitchAndThenItsNumaNode) {
  EXPECT_THAT(order_for("gpu1", 0), ElementsAre("c", "a", "b", "d"));
  EXPECT_THAT(order_for("gpu2", 0), ElementsAre("d", "a", "b", "c"));
}

TEST_F(NicAffinity, GivesEquallyNearNicsToTheRanksInTurn) {
  EXPECT_THAT(order_for("gpu0", 0), ElementsAre("a", "b", "c", "d"));
  EXPECT_THAT(order_for("gpu0", 1), ElementsAre("b", "a", "c", "d"));
  EXPECT_THAT(order_for("", 6), ElementsAre("c", "d", "a", "b"));
  EXPECT_THAT(order_for("missing", 1), ElementsAre("b", "c", "d", "a"));
}

}  // namespace
}  // namespace xfer::impl
