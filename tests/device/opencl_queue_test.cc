// A program's own OpenCL queue, wrapped as a stream.

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>

#include "support/labels.h"
#include "support/ranks.h"

namespace xfer::test {
namespace {

// Loaded here, since other tests of this program hold that xfer loads no such library unasked.
#define CL(name) \
  reinterpret_cast<decltype(&(name))>(::dlsym(::dlopen("libOpenCL.so.1", RTLD_NOW), #name))

/// Nothing on it runs while this exists.
struct HeldQueue {
  HeldQueue() {
    cl_platform_id platform = nullptr;
    cl_device_id device = nullptr;
    CL(clGetPlatformIDs)(1, &platform, nullptr);
    CL(clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, 1, &device, nullptr);
    context = CL(clCreateContext)(nullptr, 1, &device, nullptr, nullptr, nullptr);
    queue = CL(clCreateCommandQueue)(context, device, 0, nullptr);
    gate = CL(clCreateUserEvent)(context, nullptr);
    EXPECT_EQ(CL(clEnqueueBarrierWithWaitList)(queue, 1, &gate, nullptr), CL_SUCCESS);
  }
  HeldQueue(const HeldQueue&) = delete;
  HeldQueue& operator=(const HeldQueue&) = delete;
  ~HeldQueue() {
    CL(clSetUserEventStatus)(gate, CL_COMPLETE);
    CL(clFinish)(queue);
    CL(clReleaseEvent)(gate);
    CL(clReleaseCommandQueue)(queue);
    CL(clReleaseContext)(context);
  }

  cl_context context;
  cl_command_queue queue;
  cl_event gate;
};

LABEL("WrappedStream", kAnyDevice);

TEST(WrappedStream, ThatIsHeldUpLetsACallEndWithTheCommunicator) {
  const char* const type = std::getenv("XFER_DEVICE_TYPE");
  if (type == nullptr || std::string_view(type) != "opencl") GTEST_SKIP() << "it is for OpenCL";
  run_ranks(2, [](Rank& rank) {
    ::setenv("XFER_TIMEOUT", "1000", 1);  // Past the meeting's own limit.
    Communicator comm = rank.connect();
    std::optional<HeldQueue> held;
    if (rank.rank() == 0) held.emplace();
    rank.meet();
    if (held) {
      Stream wrapped(0, held->queue);
      EXPECT_THAT(error_of([&] { comm.barrier(wrapped); }), is_error(XFER_ABORTED, {"rank 1"}));
    } else {
      sleep_for_ms(200);
      comm.abort();
    }
    rank.meet();
  });
}

LABEL("DefaultStream", kAnyDevice);

TEST(DefaultStream, ThatIsHeldUpDelaysPostedCallsButNotTheirPosting) {
  const char* const type = std::getenv("XFER_DEVICE_TYPE");
  if (type == nullptr || std::string_view(type) != "opencl") GTEST_SKIP() << "it is for OpenCL";
  run_ranks(1, [](Rank& rank) {
    Communicator comm = rank.connect();
    Buffer<int> on_device(1, 0);
    Buffer<int> sum(1, 0);
    copy(on_device, std::array{1});
    std::optional<HeldQueue> held(std::in_place);
    check(xfer_set_default_stream(0, held->queue));
    Request reduction;
    comm.all_reduce(on_device, sum, XFER_SUM, reduction);
    const std::array on_host = {2};
    std::array sends = {comm.isend(on_device, 0), comm.isend(on_host, 0),
                        comm.isend(on_host, 0, 1)};
    check(xfer_set_default_stream(0, nullptr));

    // The send with another tag is not held up, and the one with the same tag does not overtake.
    std::array<std::array<int, 1>, 3> found{};
    comm.recv(found[2], 0, 1);
    std::array receives = {comm.irecv(found[0], 0), comm.irecv(found[1], 0)};
    EXPECT_FALSE(receives[0].wait_for(0.05));
    EXPECT_FALSE(reduction.test());
    held.reset();
    for (Request& receive : receives) receive.wait();
    EXPECT_THAT(found, testing::ElementsAre(std::array{1}, on_host, on_host));
    while (!reduction.test()) sleep_for_ms(1);
  });
}

}  // namespace
}  // namespace xfer::test
