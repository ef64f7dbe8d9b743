#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

namespace xfer::impl::profile {

/// The fields that xfer reads, from an event or from a trace's top-level metadata.
enum class Field : uint8_t {
  kPhase,
  kName,
  kCategory,
  kProcess,
  kThread,
  kTime,
  kLength,
  kId,
  // In an event's "args".
  kGivenName,
  kLabels,
  kShapes,
  kTypes,
  kExternalId,
  kCorrelation,
  kTaskType,
  kCollective,
  kGroup,
  kGroupSize,
  kNumber,
  kElements,
  kOutputElements,
  kFormat,
  kAlgorithm,
  kTransport,
  kBytes,
  kWait,
  kKernelTime,
  kFailed,
  kSent,
  kSentRemote,
  kTokens,
  kRows,
  kMissing,
  kPeer,
  kStall,
  kStallBytes,
  kClockShift,
  kSourceRank,
  kAddress,
  kDeviceType,
  kDevice,
  kAllocated,
  kReserved,
  // In the top-level metadata.
  kVersion,
  kRank,
  kRanks,
  kGroups,
  kHost,
  kCount,
};

/// Strings are unescaped, and other values are as the file has them. A missing field is empty.
struct Event {
  std::array<std::string_view, static_cast<size_t>(Field::kCount)> fields;

  std::string_view operator[](Field field) const { return fields[static_cast<size_t>(field)]; }
};

class EventParser {
 public:
  EventParser();
  EventParser(const EventParser&) = delete;
  EventParser& operator=(const EventParser&) = delete;
  ~EventParser();

  /// Parses a value from a JsonSplitter, and returns null unless it is a valid object. The event's
  /// fields are valid until the next call of the parser or the splitter.
  const Event* parse(std::string_view json);
  /// Visits the members of the object that parse() has just read, each value as valid JSON.
  void for_each_member(
      const std::function<void(std::string_view key, std::string_view value)>& visit);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace xfer::impl::profile
