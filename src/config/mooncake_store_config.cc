#include "config/mooncake_store_config.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>

#include "core/text.h"

namespace xfer::impl {
namespace {

constexpr auto kStoreKeys = std::to_array<std::string_view>(
    {"local_hostname", "metadata_server", "master_server_address", "global_segment_size",
     "local_buffer_size", "protocol", "device_name", "enable_ssd_offload", "ssd_offload_path",
     "tenant_id", "enable_client_http_server", "client_http_port"});

std::string trimmed_text(const Node& root, std::string_view key) {
  const Node* const node = root.find(key);
  return std::string(node == nullptr ? "" : trim(node->text()));
}

void refuse_what_xfer_lacks(const Node& root) {
  for (const std::string_view key : {"enable_ssd_offload", "enable_client_http_server"}) {
    if (!trimmed_text(root, key).empty() && root.at(key).read_with(parse_bool)) {
      throw root.at(key).error("xfer's store does not have this; set it to false");
    }
  }
  if (const std::string tenant = trimmed_text(root, "tenant_id");
      !tenant.empty() && tenant != "default") {
    throw root.at("tenant_id").error("xfer's store has no tenants; run a store for each");
  }
  const std::string protocol = boost::to_lower_copy(trimmed_text(root, "protocol"));
  if (!protocol.empty() && protocol != "tcp" && protocol != "rdma" && protocol != "efa") {
    throw root.at("protocol")
        .error(fmt::format("xfer's store does not have '{}'; choose tcp, rdma or efa", protocol));
  }
}

}  // namespace

bool is_mooncake_store_config(const Node& root) {
  const auto is_there = [&](std::string_view key) { return root.find(key) != nullptr; };
  return root.kind == Node::kMap && std::ranges::any_of(std::span(kStoreKeys).first(3), is_there);
}

JobFile read_mooncake_store_config(const Node& root) {
  root.allow_only(kStoreKeys);
  refuse_what_xfer_lacks(root);
  JobFile file;
  file.format = "Mooncake store config";
  JobFile::StoreMember& member = file.store.emplace();
  member.directory = root.at("master_server_address").read_with([](std::string_view text) {
    return parse_listen_address(text, kDefaultStorePort).text();
  });
  if (const Node* const node = root.find("global_segment_size")) {
    member.segment_size = node->read_with(parse_size);
  }
  if (const Node* const node = root.find("local_buffer_size")) {
    member.local_buffer = node->read_with(parse_size);
  }
  if (!trimmed_text(root, "local_hostname").empty()) {
    // A port there is only a part of the member's name.
    const std::string host = root.at("local_hostname").read_with([](std::string_view text) {
      return parse_listen_address(text, 0).host;
    });
    // Loopback is Mooncake's default, and says nothing about where others can reach the member.
    if (host != "localhost" && host != "::1" && !host.starts_with("127.")) {
      member.listen = HostPort{host, 0}.text();
    }
  }
  if (const std::string devices = trimmed_text(root, "device_name");
      !devices.empty() && devices != "auto-discovery" &&
      boost::to_lower_copy(trimmed_text(root, "protocol")) == "rdma") {
    root.at("device_name").read_with([&](std::string_view /*text*/) {
      file.settings.set("fabric_domain", devices);
    });
  }
  return file;
}

}  // namespace xfer::impl
