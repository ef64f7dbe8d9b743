#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "store/catalog.h"

namespace xfer::impl::store {

/// A member, as the desk knows it.
struct Client {
  struct Put {
    std::string key;
    Catalog::Object object;
    bool replaces = false;
  };

  /// A range that a put may still write, until the holder has fenced off a round.
  struct Suspect {
    Catalog::Copy copy;
    uint64_t bytes = 0;
    uint64_t round = 0;
  };

  std::function<void(const proto::ToMember&)> send;
  std::map<uint64_t, Put> puts;  ///< By version.
  std::set<uint64_t> known_segments;

  // If it lends a segment:
  Catalog::Holder* holder = nullptr;
  std::string handle;
  uint64_t segment = 0;  ///< The handle's number.
  uint64_t rounds_asked = 0;
  bool needs_rekey = false;
  std::vector<Suspect> suspects;
};

/// Answers members' questions from the catalog, and holds each answer back until the holders have
/// done what it promises. It has no clock and no socket.
class Desk {
 public:
  bool is_open() const { return is_open_; }
  /// Questions wait until then.
  void open() { is_open_ = true; }

  Client& add_client(uint64_t capacity, std::function<void(const proto::ToMember&)> send);
  /// It has died or left, or its lease has lapsed.
  void remove_client(Client& client);
  void take_records(Client& client, const proto::ToDirectory::Records& records, bool are_welcome);
  void hear(Client& client, proto::ToDirectory& message);

  /// Answers what it can, and sends the orders. It follows any of the calls above.
  void flush();

  proto::Stats stats() const;

 private:
  struct Asked {
    Client* client = nullptr;
    proto::Question question;
  };

  struct Reply {
    Client* client = nullptr;
    proto::ToMember message;
    std::map<const Catalog::Holder*, uint64_t> awaited;  ///< The orders to be obeyed first.
  };

  void answer(const Asked& asked);
  void look_up(const proto::Question& question, Reply& reply);
  void reserve(const proto::Question& question, Reply& reply);
  void commit(const proto::Question& question, Reply& reply);
  void await_drops(const std::string& key, Reply& reply);
  static void add_result(Reply& reply, xfer_status status, const Catalog::Object* object = nullptr);
  /// To the last result.
  void add_places(Reply& reply, const Catalog::Object& object);
  void abandon(const Catalog::Object& object, bool may_be_written);
  void retire_segment(Client& client);
  static void send_orders(Client& client);

  bool is_open_ = false;
  Catalog catalog_;
  std::list<Client> clients_;
  std::map<const Catalog::Holder*, Client*> lenders_;
  std::deque<Asked> asked_;
  std::list<Reply> replies_;
  uint64_t segments_made_ = 0;
  proto::Stats counts_;
};

}  // namespace xfer::impl::store
