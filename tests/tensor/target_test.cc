#include <gtest/gtest.h>

#include "fuzz/scripted_connection.h"
#include "tensor/remote/rma_target.h"
#include "transport/worker/worker.h"

namespace xfer::impl::tensor {
namespace {

constexpr size_t kReadBytes = 64 * kKiB;

/// The payload of a read's reply, if the attachment is removed before any of the reply is sent.
std::string reply_after(RmaTarget::Removal cause) {
  CopyPlan plan;
  plan.add({0, 0}, kReadBytes);
  PlanCursor cursor(plan);
  const std::string pattern(PlanChunk(cursor).from.encoded());
  const Header read{Header::kRead, 0, 1, 1, static_cast<uint32_t>(pattern.size())};
  const std::string frame =
      std::string(reinterpret_cast<const char*>(&read), sizeof read) + pattern;

  const std::shared_ptr<Worker> worker = Worker::of_this_process();
  test::ScriptedConnection script(frame);
  FramePool pool(0);
  NotificationQueue notifications;
  std::vector<std::byte> memory(kReadBytes, std::byte{'x'});
  RmaTarget target(*worker, script.connection, pool, notifications);
  target.add(1, std::make_shared<MemoryRegion>(MemoryRegion{{memory.data(), memory.size()}}));
  // The header, the description, and the end of the frame.
  for (int step = 0; step < 3; ++step) target.advance();
  EXPECT_EQ(script.written, "");
  target.remove(1, cause);
  std::ranges::fill(memory, std::byte{'y'});
  target.advance();

  Header reply;
  script.written.copy(reinterpret_cast<char*>(&reply), sizeof reply);
  EXPECT_EQ(reply.kind, Header::kReply);
  EXPECT_EQ(reply.payload_bytes, kReadBytes);
  return script.written.substr(sizeof reply);
}

TEST(RmaTarget, CompletesAReplyFromACopyOnceItsOwnerHasRevoked) {
  EXPECT_TRUE(reply_after(RmaTarget::Removal::kRevoked) == std::string(kReadBytes, 'x'));
}

TEST(RmaTarget, ReadsNoMoreForAReplyOnceItsInitiatorHasDetached) {
  EXPECT_TRUE(reply_after(RmaTarget::Removal::kDetached) == std::string(kReadBytes, '\0'));
}

}  // namespace
}  // namespace xfer::impl::tensor
