// Any bytes as each of Ascend's tables. Anything but a clear error is a finding.

#include <unistd.h>

#include "core/error.h"
#include "fuzz/target.h"
#include "profile/input/ascend_tables.h"
#include "support/memory_file.h"

using namespace xfer::impl::profile;
namespace fs = std::filesystem;

std::vector<std::string> xfer::test::fuzz_seeds() {
  return {
      "Step Id,Name,Type,Start Time(us),Duration(us),Input Shapes\r\n"
      "1,a,Add,17364.212\t,53.741,\"\"\"32,3\"\"\"\r\nN/A,b,N/A,1.7E+15,2,\r\n",
      "\xef\xbb\xbfsep=;\nOP Type;Count;Total Time(us);Min Time(us)\nAdd;3;1.959,079;6,5\n",
      "Name\tSize(KB)\tAllocation Time(us)\tDuration(us)\rx\t0.5\t12\t\r\"y\nz\"\t1\t\t3",
      "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB)\nAPP,15,,2109.6\n"};
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const xfer::test::MemoryFile file({reinterpret_cast<const char*>(data), size});
  const fs::path folder = fs::temp_directory_path() / ("xfer-tables-" + std::to_string(::getpid()));
  fs::create_directory(folder);
  for (const char* name :
       {"kernel_details.csv", "op_statistic.csv", "operator_memory.csv", "memory_record.csv"}) {
    fs::create_symlink(file.path(), folder / name);
    for (const auto& step : {std::optional<Step>(), std::optional(Step{1, {0, 20'000}, {0, 9}})}) {
      try {
        Profile profile;
        read_ascend_tables(folder, {.force = true}, step, profile);
      } catch (const xfer::impl::Error& error) {
        if (error.status() != XFER_INVALID_ARGUMENT) throw;
      }
    }
    fs::remove(folder / name);
  }
  fs::remove(folder);
  return 0;
}
