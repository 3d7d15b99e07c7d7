// Registers a benchmark CASE/PASS/DEVICE for every case, and fails if any answer is wrong.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>

#include "fatops/image.h"
#include "stopwatch.h"
#include "workload.h"

namespace fatops::bench {
namespace {

/// Null if only `fatops bench` times the case's family.
const Family* family_of(const Case& item) {
  const Family* family = Family::last;
  while (family != nullptr && item.family != family->name) family = family->previous;
  return family;
}

/// A case's name starts with its operator's.
Operator operator_of(const Case& item) {
  for (size_t index = 0; const fatops_operator* op = fatops_operator_at(index); ++index) {
    if (item.name.rfind(op->family + std::string("/"), 0) == 0) return static_cast<Operator>(op->family_index);
  }
  throw std::invalid_argument(item.name + " does not start with the name of an operator");
}

class Suite {
 public:
  void add(const Case& item, Device device) {
    if (family_of(item) == nullptr) return;
    for (const std::string& pass : item.passes) {
      const auto body = [this, item, device, pass](benchmark::State& state) { run(state, item, device, pass); };
      const std::string name = item.name + "/" + pass + (device.is_cuda() ? "/cuda" : "/cpu");
      benchmark::RegisterBenchmark(name, body)->UseManualTime()->Unit(benchmark::kMicrosecond);
    }
  }

  bool failed() const { return failed_; }

 private:
  void run(benchmark::State& state, const Case& item, Device device, const std::string& pass) {
    try {
      if (device.is_cuda() && cuda_device_count() == 0) {
        state.SkipWithMessage(FATOPS_HAS_CUDA ? "there is no GPU" : "this build has no GPU image");
        return;
      }
      measure(state, item, device, pass == "backward");
    } catch (const Exception& error) {
      if (error.code() == Code::no_image || error.code() == Code::out_of_memory) {
        state.SkipWithMessage(error.what());
      } else {
        fail(state, error);
      }
    } catch (const std::exception& error) {
      fail(state, error);
    }
  }

  void measure(benchmark::State& state, const Case& item, Device device, bool backward) {
    ImageReport report;
    check(selected_image(operator_of(item), device, &report));
    Workload& workload = verified(item, device);
    const Stopwatch stopwatch(device, workload.is_cold());
    while (state.KeepRunning()) {
      state.SetIterationTime(stopwatch.seconds([&] { backward ? workload.backward() : workload.forward(); }));
    }
    const Cost cost = workload.cost(backward);
    state.counters["bytes"] = cost.bytes;
    state.counters["flop"] = cost.flop;
    state.counters["bytes_per_second"] = {cost.bytes, benchmark::Counter::kIsIterationInvariantRate};
    state.counters["flop_per_second"] = {cost.flop, benchmark::Counter::kIsIterationInvariantRate};
    state.counters["image_arch"] = report.image.arch;
    state.SetLabel(std::string(report.image.name) + (stopwatch.cold() ? " cold" : " warm"));
  }

  /// Google Benchmark enters a benchmark several times, so the latest workload is kept.
  Workload& verified(const Case& item, Device device) {
    if (workload_ == nullptr || item.name != name_ || device != device_) {
      workload_.reset();
      std::unique_ptr<Workload> fresh = family_of(item)->make(item, device);
      fresh->forward();
      fresh->backward();
      fresh->verify();
      workload_ = std::move(fresh);
      name_ = item.name;
      device_ = device;
    }
    return *workload_;
  }

  void fail(benchmark::State& state, const std::exception& error) {
    state.SkipWithError(error.what());
    failed_ = true;
  }

  std::unique_ptr<Workload> workload_;
  std::string name_;
  Device device_;
  bool failed_ = false;
};

int run_suite(int argc, char** argv) {
  benchmark::Initialize(&argc, argv, [] {
    std::puts("fatops_bench [--quick]: small cases of every operator instead of the real shapes");
    benchmark::PrintDefaultHelp();
  });
  const auto kept = static_cast<int>(std::remove(argv + 1, argv + argc, std::string("--quick")) - argv);
  const bool quick = kept != argc;
  if (benchmark::ReportUnrecognizedArguments(kept, argv)) return 2;

  Suite suite;
  for (const Case& item : cases_of(quick ? "quick" : "gpu")) suite.add(item, Device::cuda());
  for (const Case& item : cases_of(quick ? "quick" : "cpu")) suite.add(item, Device::cpu());
  benchmark::AddCustomContext("fatops_version", version());
  const size_t matched = benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return suite.failed() || matched == 0 ? 1 : 0;
}

}  // namespace
}  // namespace fatops::bench

int main(int argc, char** argv) {
  try {
    return fatops::bench::run_suite(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "fatops_bench: %s\n", error.what());
    return 1;
  }
}
