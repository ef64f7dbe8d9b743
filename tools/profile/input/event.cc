#include "profile/input/event.h"

#include <simdjson.h>

#include <span>
#include <string>

#include "profile/model/unicode.h"
#include "profile/text/json_splitter.h"

namespace xfer::impl::profile {
namespace {

namespace json = simdjson::ondemand;

static_assert(JsonSplitter::kPadding >= simdjson::SIMDJSON_PADDING);

struct JsonKey {
  std::string_view text;
  Field field;
};

constexpr auto kOuterKeys = std::to_array<JsonKey>({
    {"ph", Field::kPhase},
    {"name", Field::kName},
    {"cat", Field::kCategory},
    {"pid", Field::kProcess},
    {"tid", Field::kThread},
    {"ts", Field::kTime},
    {"dur", Field::kLength},
    {"id", Field::kId},
    {"version", Field::kVersion},
    {"rank", Field::kRank},
    {"world_size", Field::kRanks},
    {"pg_count", Field::kGroups},
    {"host", Field::kHost},
});

constexpr auto kArgumentKeys = std::to_array<JsonKey>({
    {"name", Field::kGivenName},
    {"labels", Field::kLabels},
    // PyTorch's.
    {"External id", Field::kExternalId},
    {"external id", Field::kExternalId},
    {"correlation", Field::kCorrelation},
    {"Input Dims", Field::kShapes},
    {"Input dims", Field::kShapes},
    {"Input type", Field::kTypes},
    {"Collective name", Field::kCollective},
    {"Process Group Name", Field::kGroup},
    {"Group size", Field::kGroupSize},
    {"Seq", Field::kNumber},
    {"In msg nelems", Field::kElements},
    {"Out msg nelems", Field::kOutputElements},
    {"dtype", Field::kFormat},
    {"Bytes", Field::kBytes},
    {"Addr", Field::kAddress},
    {"Device Type", Field::kDeviceType},
    {"Device Id", Field::kDevice},
    {"Total Allocated", Field::kAllocated},
    {"Total Reserved", Field::kReserved},
    // Ascend's.
    {"Task Type", Field::kTaskType},
    {"count", Field::kElements},
    {"data_type", Field::kFormat},
    {"alg_type", Field::kAlgorithm},
    {"size(Byte)", Field::kBytes},
    {"src rank", Field::kSourceRank},
    {"dst rank", Field::kPeer},
    // xfer's.
    {"group", Field::kGroup},
    {"size", Field::kGroupSize},
    {"seq", Field::kNumber},
    {"format", Field::kFormat},
    {"algorithm", Field::kAlgorithm},
    {"transport", Field::kTransport},
    {"bytes", Field::kBytes},
    {"wait_us", Field::kWait},
    {"kernel_us", Field::kKernelTime},
    {"failed", Field::kFailed},
    {"sent", Field::kSent},
    {"sent_remote", Field::kSentRemote},
    {"tokens", Field::kTokens},
    {"rows", Field::kRows},
    {"missing", Field::kMissing},
    {"rank", Field::kRank},
    {"peer", Field::kPeer},
    {"stall_us", Field::kStall},
    {"stall_bytes", Field::kStallBytes},
    {"shift_ns", Field::kClockShift},
});

/// simdjson lets the second half of a surrogate pair stand alone.
std::string_view checked(std::string_view text) {
  if (text.find('\xed') != std::string_view::npos && valid_utf8(text) != text) {
    throw simdjson::simdjson_error(simdjson::STRING_ERROR);
  }
  return text;
}

std::string_view json_of(json::value value) {
  switch (value.type()) {
    case json::json_type::array: return value.get_array().value().raw_json().value();
    case json::json_type::object: return value.get_object().value().raw_json().value();
    default:
      const std::string_view token = value.raw_json_token();
      return token.substr(0, token.find_last_not_of(" \t\r\n") + 1);
  }
}

std::string_view text_of(json::value value) {
  switch (value.type()) {
    case json::json_type::string: return checked(value.get_string());
    case json::json_type::object:
    case json::json_type::null: return {};
    default: return json_of(value);
  }
}

void read_fields(json::object object, std::span<const JsonKey> keys, Event& event) {
  for (json::field field : object) {
    const std::string_view text = field.unescaped_key();
    const auto key = std::ranges::find_if(keys, [text](const JsonKey& each) {
      return each.text.size() == text.size() && each.text[0] == text[0] && each.text == text;
    });
    if (key != keys.end()) {
      event.fields[static_cast<size_t>(key->field)] = text_of(field.value());
    } else if (text == "args" && field.value().type() == json::json_type::object) {
      read_fields(field.value().get_object(), kArgumentKeys, event);
    }
  }
}

}  // namespace

struct EventParser::State {
  json::parser parser;
  std::string repaired;
  std::string_view parsed;
  Event event;

  json::document open(std::string_view text) {
    return parser.iterate(text.data(), text.size(), text.size() + JsonSplitter::kPadding).value();
  }

  bool read(std::string_view text) {
    event = {};
    parsed = text;
    try {
      json::document document = open(text);
      read_fields(document.get_object(), kOuterKeys, event);
      return true;
    } catch (const simdjson::simdjson_error&) {
      return false;
    }
  }
};

EventParser::EventParser() : state_(std::make_unique<State>()) {}
EventParser::~EventParser() = default;

const Event* EventParser::parse(std::string_view json) {
  if (!json.starts_with('{') || !json.ends_with('}')) return nullptr;
  if (state_->read(json)) return &state_->event;
  state_->repaired = repair_strings(json);
  const size_t size = state_->repaired.size();
  state_->repaired.append(JsonSplitter::kPadding, ' ');
  return state_->read({state_->repaired.data(), size}) ? &state_->event : nullptr;
}

void EventParser::for_each_member(
    const std::function<void(std::string_view, std::string_view)>& visit) {
  // parse() skips what it does not need, and so leaves some bad strings unnoticed.
  std::string text = repair_strings(state_->parsed);
  const size_t size = text.size();
  text.append(JsonSplitter::kPadding, ' ');
  json::document document = state_->open({text.data(), size});
  for (json::field field : document.get_object()) {
    const std::string_view key = field.unescaped_key();
    visit(key, json_of(field.value()));
  }
}

}  // namespace xfer::impl::profile
