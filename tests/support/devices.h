#pragma once

#include <gtest/gtest.h>

#include "core/error.h"
#include "device/device.h"

namespace xfer::test {

/// For tests on whichever devices XFER_DEVICE_TYPE gives. They are skipped if that is CUDA and
/// there is no card, and only then: OpenCL runs anywhere.
class OnDevice : public testing::Test {
 protected:
  void SetUp() override {
    try {
      impl::device_count();
    } catch (const impl::Error& error) {
      if (impl::process_settings().device_type != impl::DeviceType::kCuda) throw;
      GTEST_SKIP() << error.what();
    }
  }
};

}  // namespace xfer::test
