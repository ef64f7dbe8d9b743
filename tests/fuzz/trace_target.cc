// Any bytes as a trace, through every report. Anything but a clear error is a finding.

#include "fuzz/target.h"
#include "profile/analysis/analysis.h"
#include "profile/analysis/job_comparison.h"
#include "profile/input/load.h"
#include "profile/job/latest_run.h"
#include "profile/model/unicode.h"
#include "profile/output/outputs.h"
#include "profile/reports/comparison.h"
#include "support/memory_file.h"

using namespace xfer::impl::profile;

std::vector<std::string> xfer::test::fuzz_seeds() {
  return {
      R"seed({"distributedInfo":{"rank":1,"world_size":2},"baseTimeNanoseconds":5,"traceEvents":[
{"ph":"X","cat":"user_annotation","name":"ProfilerStep#1","pid":1,"tid":1,"ts":0,"dur":90},
{"ph":"X","cat":"python_function","name":"nn.Module: A_0","pid":1,"tid":1,"ts":1,"dur":50},
{"ph":"X","cat":"cpu_op","name":"aten::mm","pid":1,"tid":1,"ts":2,"dur":9.5,"args":{"External id":4,"Input Dims":[[2,3],[]]}},
{"ph":"X","cat":"cuda_runtime","name":"launch\d\ud800","pid":1,"tid":1,"ts":3,"dur":1,"args":{"correlation":7}},
{"ph":"X","cat":"kernel","name":"void f<1>(int)","pid":0,"tid":"7","ts":5,"dur":3e1,"args":{"correlation":7}},
{"ph":"X","cat":"kernel","name":"ncclKernel_AllReduce","pid":0,"tid":8,"ts":9,"dur":40,"args":{"External id":4,"In msg nelems":8,"dtype":"Float"}},
{"ph":"s","cat":"fwdbwd","id":1,"pid":1,"tid":1,"ts":2},{"ph":"f","cat":"fwdbwd","id":1,"pid":1,"tid":2,"ts":60},
{"ph":"B","cat":"cpu_op","name":"gloo:barrier","pid":1,"tid":2,"ts":60},{"ph":"E","pid":1,"tid":2,"ts":70},
{"ph":"i","name":"[memory]","pid":1,"tid":1,"ts":4,"args":{"Bytes":64,"Addr":1,"Total Allocated":64,"Device Type":1}}]})seed",
      R"seed([{"ph":"X","cat":"cpu_op","name":"ProfilerStep#1","pid":1,"tid":1,"ts":"1736408883688100.930","dur":900},
{"ph":"X","cat":"cpu_op","name":"aten::add","pid":1,"tid":1,"ts":"1736408883688177.930","dur":5,"args":{"Input Dims":"2,3;\r\n"}},
{"ph":"X","name":"Add","pid":2,"tid":2,"ts":"1736408883688200.1","dur":3.0625,"args":{"Task Type":"AI_CORE"}},
{"ph":"X","name":"hcom_allReduce__1_0_1","pid":3,"tid":0,"ts":"1736408883688201","dur":9,"args":{"count":4,"data_type":"FP32"}},
{"ph":"X","name":"Communication(Not Overlapped)","pid":4,"tid":0,"ts":"1736408883688204","dur":6},
{"ph":"f","cat":"async_npu","id":1736408883700059821,"pid":2,"tid":2,"ts":"1736408883688200.1"},
{"ph":"s","cat":"async_npu","id":1736408883700059821,"pid":1,"tid":1,"ts":"1736408883688177.930"},
{"ph":"M","name":"process_name","pid":2,"args":{"name":"Ascend Hardware"}},)seed",
      R"({"xfer":{"version":1},"distributedInfo":{"rank":0,"world_size":2},"traceEvents":[
{"ph":"M","name":"xfer_group","pid":0,"args":{"group":"ab","size":2}},
{"ph":"X","cat":"xfer","name":"all_reduce","pid":0,"args":{"group":"ab","format":"fp32","seq":1,"bytes":64,"wait_us":1.5,"kernel_us":0.5},"tid":3,"ts":7.125,"dur":4},
{"ph":"M","name":"xfer_clock","pid":0,"args":{"shift_ns":-5}},
{"ph":"i","cat":"xfer_link","name":"received","pid":0,"args":{"group":"ab","peer":0,"bytes":64,"stall_us":1},"tid":3,"ts":11},
{"ph":"X","cat":"xfer","name":"combine","pid":0,"args":{"group":"ab","seq":2,"bytes":9,"sent":7,"sent_remote":7,"rows":3},"tid":3,"ts":12,"dur":4},
{"ph":"X","cat":"xfer","name":"send","pid":0,"args":{"group":"ab","seq":1,"failed":true},"tid":3,"ts":17,"dur":4}
],"droppedCalls":2})"};
}

namespace {

void write_out(const Report& report) {
  for (const Table& table : report.tables) {
    for (size_t index = 0; index < table.rows; ++index) {
      const Row row = table.row(index);
      if (row.size() != table.columns.size()) throw std::logic_error("a row is of the wrong width");
      for (const Cell& cell : row) {
        const auto* const text = std::get_if<std::string>(&cell);
        if (text != nullptr && valid_utf8(*text) != *text) throw std::logic_error("not UTF-8");
      }
    }
  }
  write_json(report, "/dev/null");
  write_page(report, "/dev/null");
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const xfer::test::MemoryFile file({reinterpret_cast<const char*>(data), size});
  const auto load = [&](std::optional<int64_t> step) {
    return load_profile(file.path(), {{.force = true}, {.keeps_python_calls = true}, step});
  };
  try {
    const Profile whole = load(std::nullopt);
    const Comparison same(whole, whole, {.by_shapes = true, .most_kernels = 1});
    write_out(same.report());
    summarize_comparison(same.report());
    SymbolTable symbols;
    const auto job = [&] {
      std::mutex mutex;
      std::vector<RankTrace> traces(3, condense(load(std::nullopt), symbols, mutex));
      traces[1].rank = 7;
      traces[2].rank = 8;
      traces[2].shift(40'000);
      if (!traces[2].calls.empty()) traces[2].calls[0].span.begin = traces[2].calls[0].span.end;
      return latest_run(std::move(traces), std::nullopt, symbols);
    };
    write_out(compare_jobs({job()}, {job()}, symbols).report);
    if (!whole.collectives.empty()) {
      const Report report = analyze(job(), symbols);
      write_out(report);
      summarize_analysis(report);
    }
    const Profile step = load(1);
    const Comparison part(step, whole, {.by_kernel_type = true});
    write_out(part.report());
    summarize_comparison(part.report());
  } catch (const xfer::impl::Error& error) {
    if (error.status() != XFER_INVALID_ARGUMENT) throw;
  }
  return 0;
}
