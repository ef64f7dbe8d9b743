#include "info.h"

#include <fmt/core.h>

#include <fstream>
#include <string>

#include "core/error.h"
#include "core/settings.h"
#include "core/sizes.h"
#include "device/device.h"
#include "quant/kernels.h"
#include "transport/fabric/providers.h"

namespace xfer::tools {
namespace {

using namespace impl;

std::string_view default_of(const Setting& setting) {
  return setting.default_value.empty() ? "none" : setting.default_value;
}

/// Requests a huge page, and checks whether Linux provided one.
bool gets_huge_pages() {
  const auto memory = find_device(XFER_HOST).reserve(kHugePage);
  memory->commit(0, kHugePage);
  *static_cast<volatile std::byte*>(memory->base()) = std::byte{0};
  std::ifstream usage("/proc/self/smaps_rollup");
  for (std::string word; usage >> word;) {
    if (word == "ShmemPmdMapped:") return usage >> word && word != "0";
  }
  return false;
}

void print_devices() {
  if (device_type() == DeviceType::kEmulated) {
    fmt::print("devices     {} emulated (no accelerator is used)\n", device_count());
    return;
  }
  for (int id = 0; id < device_count(); ++id) {
    fmt::print("device      {}\n", find_device(id).name());
  }
}

std::string describe_fabric(const Settings& settings) {
  try {
    const std::vector<NetworkInterface> interfaces =
        settings.interface.empty() ? list_interfaces()
                                   : choose_interfaces(settings.interface, false, std::nullopt);
    return "provider " +
           describe(
               *find_providers({settings, interfaces, settings.device_id.value_or(0)}).front());
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

void print_info() {
  const Settings settings = process_settings();
  const Kernels kernels(settings.simd);
  find_device(settings.device_id.value_or(0));

  std::string levels;
  for (const Simd level : Kernels::supported()) levels += fmt::format(" {}", name_of(level));
  std::string formats;
  for (const NamedFormat& format : kNamedFormats) formats += fmt::format(" {}", format.name);

  fmt::print("xfer {}\n\n", xfer_version());
  print_devices();
  fmt::print("transports  shm, tcp, fabric ({})\n", describe_fabric(settings));
  for (const NetworkInterface& each : list_interfaces()) {
    fmt::print("interface   {} {}\n", each.name, each.address.host());
  }
  fmt::print("SIMD        {} (available:{})\n", name_of(kernels.level()), levels);
  fmt::print("huge pages  {}\n", gets_huge_pages() ? "yes" : "no");
  fmt::print("formats    {}\n\nsettings\n", formats);
  for (const Setting& setting : settings_table()) {
    const bool is_default = !environment(setting.variable());
    fmt::print("  {} = {}{}\n      {}\n      ({}; default {}; scope: {})\n", setting.variable(),
               setting.show(settings), is_default ? "" : "  [from the environment]", setting.help,
               setting.type, default_of(setting), name_of(setting.scope));
  }
}

void print_settings_as_markdown() {
  fmt::print("| key | values | default | scope | meaning |\n| --- | --- | --- | --- | --- |\n");
  for (const Setting& setting : settings_table()) {
    fmt::print("| `{}` | {} | {} | {} | {} |\n", setting.key, setting.type, default_of(setting),
               name_of(setting.scope), setting.help);
  }
}

}  // namespace xfer::tools
