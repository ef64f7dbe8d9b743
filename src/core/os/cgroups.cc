#include "core/os/cgroups.h"

#include <algorithm>
#include <fstream>

#include "core/text.h"

namespace xfer::impl {

std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root) {
  const std::string mount =
      root + "/sys/fs/cgroup" + (controller.empty() ? "" : "/") + std::string(controller);
  std::vector<std::string> folders;
  std::ifstream memberships(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    if (controllers != controller && std::ranges::count(split(controllers, ','), controller) == 0)
      continue;
    path += '/';
    for (size_t end = 0; end != std::string::npos; end = path.find('/', end + 1)) {
      folders.push_back(mount + path.substr(0, end));
    }
  }
  return folders;
}

}  // namespace xfer::impl
