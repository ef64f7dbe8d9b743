#include "config/rank_table.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/predicate.hpp>
#include <map>
#include <utility>

#include "core/text.h"

namespace xfer::impl {
namespace {

/// False for a host that is empty, a placeholder, or masked as in "10.xx.xx.7".
bool can_be_dialed(std::string_view host) {
  const auto is_mask = [](std::string_view part) {
    return part.find_first_not_of("xX-") == std::string_view::npos;
  };
  return is_host_name(host) && host != "reserve" && host != "0.0.0.0" &&
         std::ranges::none_of(split(host, '.'), is_mask);
}

/// The first of `candidates` that is present and can be dialed, or an empty string.
std::string address_among(std::initializer_list<const Node*> candidates) {
  for (const Node* const each : candidates) {
    if (each != nullptr && can_be_dialed(trim(each->text())))
      return std::string(trim(each->text()));
  }
  return {};
}

std::string read_host_id(const Node& id, std::string_view suffix = "") {
  return id.read_with([&](std::string_view text) {
    std::string name = std::string(trim(text)).append(suffix);
    Config().set("host_id", name);
    return name;
  });
}

/// A device of -1 marks a rank that runs on the host's processor.
std::optional<int> read_device(const Node* id) {
  const int64_t device = id == nullptr ? -1 : id->integer(-1, INT32_MAX);
  return device < 0 ? std::nullopt : std::optional(static_cast<int>(device));
}

std::span<const Node> filled_list(const Node& parent, std::string_view key) {
  const Node& list = parent.at(key);
  if (list.list().empty()) throw list.error("it needs at least one entry");
  return list.list();
}

/// Returns an error if `parent` has a count under `key` that differs from what is listed.
std::optional<Error> check_count(const Node& parent, std::string_view key, std::string_view list,
                                 size_t listed) {
  const Node* const count = parent.find(key);
  if (count == nullptr || std::cmp_equal(count->integer(0, INT32_MAX), listed)) return std::nullopt;
  return count->error(fmt::format("it says {}, and {} has {}", count->text(), list, listed));
}

/// Collects a table's ranks, in the file's order, into its hosts.
class TableBuilder {
 public:
  /// Finds or adds a host. The reference is valid until the next call.
  JobFile::Host& host(const std::string& name, const std::string& address) {
    const auto [found, is_new] = indices_.emplace(name, file_.hosts.size());
    if (is_new) file_.hosts.emplace_back().name = name;
    JobFile::Host& host = file_.hosts[found->second];
    if (host.address.empty()) host.address = address;
    return host;
  }

  /// Like host(), for the forms that list each host once.
  JobFile::Host& new_host(const Node& id, const std::string& address) {
    const std::string name = read_host_id(id);
    if (const auto [first, is_new] = lines_.emplace(name, id.line); !is_new) {
      throw id.error(fmt::format("'{}' is on line {} already", name, first->second));
    }
    return host(name, address);
  }

  /// `entry` describes the rank. Without a `rank_id`, it gets the next rank.
  void add_rank(JobFile::Host& host, const Node& entry, const Node* rank_id, const Node* device) {
    const int line = (rank_id != nullptr ? *rank_id : entry).line;
    (rank_id != nullptr ? numbered_line_ : unnumbered_line_) = line;
    if (numbered_line_ && unnumbered_line_) {
      fail(XFER_INVALID_ARGUMENT,
           "line {}: rank_id is missing, and line {} has one; give it for all ranks or for none",
           *unnumbered_line_, *numbered_line_);
    }
    if (ranks_ == kMaxRanks) throw entry.error(fmt::format("the limit is {} ranks", kMaxRanks));
    const int64_t rank = rank_id != nullptr ? rank_id->integer(0, kMaxRanks - 1) : ranks_;
    host.members.push_back({static_cast<int>(rank), read_device(device), line});
    ++ranks_;
  }

  void warn(const std::optional<Error>& mismatch) {
    if (mismatch) file_.warnings.push_back(fmt::format("{}; the list is used", mismatch->what()));
  }

  JobFile finish(std::string format) && {
    file_.format = std::move(format);
    return std::move(file_);
  }

 private:
  JobFile file_;
  std::map<std::string, size_t> indices_;
  std::map<std::string, int> lines_;
  int ranks_ = 0;
  std::optional<int> numbered_line_;
  std::optional<int> unnumbered_line_;
};

void read_servers(const Node& root, TableBuilder& table) {
  const std::span servers = filled_list(root, "server_list");
  for (const Node& server : servers) {
    const Node& id = server.at("server_id");
    JobFile::Host& host = table.new_host(id, address_among({server.find("host_ip"), &id}));
    for (const Node& device : filled_list(server, "device"))
      table.add_rank(host, device, &device.at("rank_id"), &device.at("device_id"));
  }
  if (const auto error = check_count(root, "server_count", "server_list", servers.size()))
    throw Error(*error);
}

void read_nodes(const Node& root, TableBuilder& table) {
  for (const Node& node : filled_list(root, "node_list")) {
    const Node& id = node.at("node_addr");
    JobFile::Host& host = table.new_host(id, address_among({&id}));
    for (const Node& rank : filled_list(node, "ranks"))
      table.add_rank(host, rank, &rank.at("rank_id"), rank.find("device_id"));
  }
}

/// An instance is a pod with its devices, or one rank. Returns the number of its devices.
size_t read_instance(const Node& instance, TableBuilder& table) {
  const Node* const server = instance.find("server_id");
  const Node* const name = server != nullptr ? server : instance.find("pod_name");
  if (name == nullptr) throw instance.error("server_id is missing, and so is pod_name");
  JobFile::Host& host = table.host(read_host_id(*name), address_among({server}));
  const std::span devices = filled_list(instance, "devices");
  for (const Node& device : devices) {
    const Node* rank = device.find("rank_id");
    if (rank == nullptr) {
      rank = instance.find("rank_id");
      if (rank != nullptr && devices.size() > 1) {
        throw rank->error(fmt::format(
            "a rank has one device, and this instance has {}; give each device its own rank_id",
            devices.size()));
      }
    }
    table.add_rank(host, device, rank, &device.at("device_id"));
  }
  return devices.size();
}

/// These tables are edited by hand, and the lists say it all, so a wrong count is only a warning.
void read_groups(const Node& root, TableBuilder& table) {
  const std::span groups = filled_list(root, "group_list");
  table.warn(check_count(root, "group_count", "group_list", groups.size()));
  for (const Node& group : groups) {
    const std::span instances = filled_list(group, "instance_list");
    size_t devices = 0;
    for (const Node& instance : instances) devices += read_instance(instance, table);
    table.warn(check_count(group, "instance_count", "instance_list", instances.size()));
    for (const std::string_view key : {"device_count", "device_num"})
      table.warn(check_count(group, key, "the group", devices));
  }
}

/// Layer 0 of the network is one server, or a rack. In a rack, local_id runs on through the hosts
/// while device_id starts again on each, so their difference tells the hosts apart.
std::string host_of_rank(const Node& rank) {
  constexpr int64_t kDevicesPerHost = 8;
  const Node& levels = rank.at("level_list");
  const auto lowest = std::ranges::find_if(levels.list(), [](const Node& level) {
    return level.at("net_layer").integer(0, INT32_MAX) == 0;
  });
  if (lowest == levels.list().end()) throw levels.error("net_layer 0, the rank's host, is missing");
  const Node* const local = rank.find("local_id");
  const int64_t first = (local != nullptr ? local->integer(0, INT32_MAX) : 0) -
                        read_device(&rank.at("device_id")).value_or(0);
  const bool is_later_host = first > 0 && first % kDevicesPerHost == 0;
  return read_host_id(lowest->at("net_instance_id"),
                      is_later_host ? fmt::format("+{}", first) : "");
}

/// The addresses in this form are those of the devices' own ports, so its hosts have none.
void read_ranks(const Node& root, TableBuilder& table) {
  const std::span ranks = filled_list(root, "rank_list");
  for (const Node& rank : ranks) {
    table.add_rank(table.host(host_of_rank(rank), ""), rank, rank.find("rank_id"),
                   &rank.at("device_id"));
  }
  if (const auto error = check_count(root, "rank_count", "rank_list", ranks.size()))
    throw Error(*error);
}

struct Form {
  std::string_view list;
  std::array<double, 2> versions;  ///< The first is the default.
  void (*read)(const Node& root, TableBuilder& table);
};

constexpr std::array<Form, 4> kForms = {{{"server_list", {1.0, 1.2}, read_servers},
                                         {"node_list", {1.1, 1.1}, read_nodes},
                                         {"rank_list", {2.0, 2.0}, read_ranks},
                                         {"group_list", {0.1, 1.0}, read_groups}}};

/// A table may have the lists of several forms. Its version then says which one counts.
const Form& find_form(const Node& root, std::optional<double> version) {
  const Form* other = nullptr;
  for (const Form& form : kForms) {
    if (root.find(form.list) == nullptr) continue;
    if (!version || std::ranges::count(form.versions, *version) > 0) return form;
    if (other == nullptr) other = &form;
  }
  if (other != nullptr) {
    const auto [first, second] = other->versions;
    const Node& given = root.at("version");
    throw given.error(fmt::format("xfer reads {} in {}, and this is {}", other->list,
                                  first == second
                                      ? fmt::format("version {:.1f}", first)
                                      : fmt::format("versions {:.1f} and {:.1f}", first, second),
                                  given.text()));
  }
  if (const Node* const jobs = root.find("server_group_list")) {
    throw jobs->error(
        "this is a global table of several jobs; give the table of one job, which has its "
        "server_list at the top");
  }
  throw root.error("server_list is missing, and so are group_list, node_list and rank_list");
}

}  // namespace

bool is_rank_table(const Node& root) {
  return std::ranges::any_of(root.entries(), [](const Node& entry) {
    return entry.key == "status" || entry.key == "server_count" ||
           entry.key == "server_group_list" ||
           std::ranges::count(kForms, entry.key, &Form::list) > 0;
  });
}

JobFile read_rank_table(const Node& root) {
  const Node* const status = root.find("status");
  if (status != nullptr && !boost::iequals(trim(status->text()), "completed")) {
    throw status->error(
        fmt::format("the table is '{}', and can be used once it is 'completed'", status->text()));
  }
  std::optional<double> version;
  if (const Node* const node = root.find("version"))
    version = node->read_with([](std::string_view text) { return parse_real(text, 0, 1000); });
  const Form& form = find_form(root, version);
  TableBuilder table;
  form.read(root, table);
  return std::move(table).finish(
      form.read == read_groups
          ? "HCCL rank table with group_list"
          : fmt::format("HCCL rank table {:.1f}", version.value_or(form.versions.front())));
}

}  // namespace xfer::impl
