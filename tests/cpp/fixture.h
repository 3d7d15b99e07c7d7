// The fixture that runs a test on each device and dtype, and its seeded random trials.
#pragma once

#include <functional>
#include <optional>
#include <ostream>

#include "support.h"

namespace fatops::tests {

constexpr const char* kSkipVariants = "FATOPS_SKIP_VARIANTS";

// FATOPS_EXPECT_IMAGE: the image that the first GPU must run, "none" if none fits it, or empty if it is not known.
std::string expected_gpu_image();

struct Target {
  Device device;
  DType dtype;
};

std::ostream& operator<<(std::ostream& stream, const Target& target);
std::vector<Target> every_dtype_on(Device device);

// Runs one test body on each target. Those on the GPU are skipped where there is none.
class TargetTest : public testing::TestWithParam<Target> {
 protected:
  // Gives each call a poisoned workspace of just the size that it asks for.
  class Caller : public Runner {
   public:
    explicit Caller(TargetTest& test) : Runner(TargetTest::device()), test_(test) {}

    template <typename Function, typename... Arguments>
    void operator()(Function&& function, const Arguments&... arguments) {
      Context given = context;
      Status status = function(arguments..., given);
      if (status.code == Code::needs_workspace) {
        const Operand workspace = test_.output({static_cast<int64_t>(status.workspace_bytes)}, DType::u8);
        given.workspace = workspace.view().data;
        given.workspace_bytes = status.workspace_bytes;
        status = function(arguments..., given);
        check(synchronize(device(), given.stream));
      }
      check(status);
    }

    Context context;

   private:
    TargetTest& test_;
  };

  void SetUp() override;

  static Device device() { return GetParam().device; }
  static DType dtype() { return GetParam().dtype; }

  Operand input(const Tensor& tensor, DType element = dtype());
  Operand output(const Sizes& sizes, DType element = dtype());  // Poisoned.

  // Runs `body`, and on a GPU once more for each of `skips`, a value of FATOPS_SKIP_VARIANTS, so that the kernels
  // behind the specialised ones run too.
  void for_each_variant(const std::vector<std::string>& skips, const std::function<void()>& body);

  // Runs `body` for FATOPS_TRIALS seeds from FATOPS_SEED on, each with a random context. Its floating-point inputs and
  // outputs get random layouts, and every guard byte and input must survive it. Each seed runs for each variant.
  void for_each_trial(const std::vector<std::string>& skips, const std::function<void(Draw&)>& body);

  Caller run{*this};

 private:
  struct Trial {
    Draw draw;
    std::optional<Layout> layout;  // Of every operand, or else each draws its own.
    std::vector<Operand> operands;
    std::vector<std::pair<Operand, Array>> inputs;  // With what they held.
  };

  Operand placed(const Array& dense);
  void run_trial(unsigned seed, const std::function<void(Draw&)>& body);

  std::optional<Trial> trial_;
};

}  // namespace fatops::tests

#define FATOPS_TEST_EVERY_DTYPE(Suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::ValuesIn(every_dtype_on(Device::cpu())),  \
                           testing::PrintToStringParamName());                            \
  INSTANTIATE_TEST_SUITE_P(Gpu, Suite, testing::ValuesIn(every_dtype_on(Device::cuda())), \
                           testing::PrintToStringParamName())

#define FATOPS_TEST_ONE_DTYPE(Suite)                                                        \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::Values(Target{Device::cpu(), DType::f32}),  \
                           testing::PrintToStringParamName());                              \
  INSTANTIATE_TEST_SUITE_P(Gpu, Suite, testing::Values(Target{Device::cuda(), DType::f32}), \
                           testing::PrintToStringParamName())
