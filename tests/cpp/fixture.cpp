#include "fixture.h"

#include <cstdlib>

namespace fatops::tests {
namespace {

constexpr unsigned kDefaultTrials = 8;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

unsigned number_in(const char* name, unsigned otherwise) {
  const std::string value = variable(name);
  if (value.empty()) return otherwise;
  if (value.size() <= 9 && value.find_first_not_of("0123456789") == std::string::npos) return std::stoul(value);
  throw std::invalid_argument(std::string(name) + " must be a whole number below 10^9, got '" + value + "'");
}

Layout any_layout(Draw& draw) {
  return draw.one_of({Layout::row_major, Layout::shifted, Layout::channels_last, Layout::scattered});
}

}  // namespace

std::string expected_gpu_image() { return variable("FATOPS_EXPECT_IMAGE"); }

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  constexpr const char* kNames[] = {"f16", "bf16", "f32", "f64"};
  return stream << kNames[static_cast<int>(target.dtype)];
}

std::vector<Target> every_dtype_on(Device device) {
  return {{device, DType::f16}, {device, DType::bf16}, {device, DType::f32}, {device, DType::f64}};
}

void TargetTest::SetUp() {
  if (!device().is_cuda()) return;
  if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  if (expected_gpu_image() == "none") GTEST_SKIP() << "no image fits this GPU";
}

Operand TargetTest::placed(const Array& dense) {
  if (!trial_) return dense;
  // Tables of integers must be contiguous.
  const bool is_real = dense.view().dtype <= DType::f64;
  const Layout layout = is_real ? trial_->layout.value_or(any_layout(trial_->draw)) : Layout::row_major;
  return trial_->operands.emplace_back(dense, layout, trial_->draw);
}

Operand TargetTest::input(const Tensor& tensor, DType element) {
  const Array dense = to_array(tensor, element, device());
  const Operand operand = placed(dense);
  if (trial_) trial_->inputs.emplace_back(operand, dense);
  return operand;
}

Operand TargetTest::output(const Sizes& sizes, DType element) {
  const std::vector<uint8_t> bytes(element_count(sizes) * size_of(element), kPoison);
  return placed(Array::from_host(bytes.data(), element, device(), sizes));
}

void TargetTest::run_trial(unsigned seed, const std::function<void(Draw&)>& body) {
  Draw draw(4 * seed + static_cast<unsigned>(dtype()));
  run.context.threads = draw.between(1, 5);
  run.context.deterministic = draw.one_in(3);
  run.context.allow_tf32 = draw.one_in(2);
  Trial& trial = trial_.emplace(Trial{Draw(draw.between(0, 1 << 30)), {}, {}, {}});
  if (!draw.one_in(4)) trial.layout = draw.one_in(3) ? Layout::row_major : any_layout(draw);
  EXPECT_NO_THROW(body(draw));
  for (size_t index = 0; index < trial.operands.size(); ++index) {
    EXPECT_TRUE(trial.operands[index].guards_are_intact()) << "written outside operand " << index;
  }
  for (size_t index = 0; index < trial.inputs.size(); ++index) {
    const auto& [now, before] = trial.inputs[index];
    EXPECT_TRUE(bytes_of(now.dense()) == bytes_of(before)) << "input " << index << " has changed";
  }
  trial_.reset();
}

void TargetTest::for_each_variant(const std::vector<std::string>& skips, const std::function<void()>& body) {
  const std::string outer = variable(kSkipVariants);
  std::vector<std::string> rounds{outer};
  for (size_t index = 0; device().is_cuda() && index < skips.size(); ++index)
    rounds.push_back(outer.empty() ? skips[index] : outer + "," + skips[index]);
  for (const std::string& skip : rounds) {
    SCOPED_TRACE(testing::Message() << kSkipVariants << "=" << skip);
    setenv(kSkipVariants, skip.c_str(), 1);
    body();
  }
  setenv(kSkipVariants, outer.c_str(), 1);
}

void TargetTest::for_each_trial(const std::vector<std::string>& skips, const std::function<void(Draw&)>& body) {
  const unsigned first = number_in("FATOPS_SEED", 0), end = first + number_in("FATOPS_TRIALS", kDefaultTrials);
  for (unsigned seed = first; seed < end && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "FATOPS_SEED=" << seed);
    for_each_variant(skips, [&] { run_trial(seed, body); });
  }
}

}  // namespace fatops::tests
