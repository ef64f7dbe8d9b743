#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace xfer::impl {

/// The folders of this process's cgroup and of its ancestors, whose limits apply too. `controller`
/// names a hierarchy of cgroup v1, or is empty for v2. `root` is the parent of /proc and /sys.
std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root);

}  // namespace xfer::impl
