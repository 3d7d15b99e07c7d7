#include <cstdlib>

#include "fixture.h"

namespace fatops::tests {
namespace {

std::vector<std::string> names_of(const ImageList& list) {
  std::vector<std::string> names(list.count);
  for (int index = 0; index < list.count; ++index) names[index] = list.images[index].name;
  return names;
}

void expect_complete(const ImageReport& report) {
  int listed = 0;
  for (const std::string& name : names_of(report.present)) listed += name == report.image.name ? 1 : 0;
  EXPECT_EQ(listed, 1) << report.image.name;
  EXPECT_STRNE(report.device_name, "");
  EXPECT_STRNE(report.reason, "");
}

TEST(ImageReport, NamesTheCpuInstructionSet) {
  const char* forced = std::getenv("FATOPS_CPU_ISA");
  for (int32_t family = 0; family < kOperatorCount; ++family) {
    ImageReport report;
    check(selected_image(static_cast<Operator>(family), Device::cpu(), &report));
    expect_complete(report);
    EXPECT_EQ(report.image.kind, Image::Kind::cpu);
    if (forced == nullptr || *forced == '\0') continue;
    EXPECT_STREQ(report.image.name, forced);
    EXPECT_TRUE(mentions(report.reason, {"FATOPS_CPU_ISA"}));
  }
}

TEST(ImageReport, NamesTheGpuImage) {
  const std::string expected = expected_gpu_image();
  if (expected == "none" || (expected.empty() && cuda_device_count() == 0)) GTEST_SKIP() << "no usable GPU";
  for (int32_t family = 0; family < kOperatorCount; ++family) {
    ImageReport report;
    check(selected_image(static_cast<Operator>(family), Device::cuda(), &report));
    expect_complete(report);
    const std::string name = report.image.name;
    const std::string prefix = report.image.kind == Image::Kind::sass ? "sm_" : "compute_";
    EXPECT_EQ(name.rfind(prefix + std::to_string(report.image.arch), 0), 0U) << name;
    if (expected.empty()) continue;
    EXPECT_EQ(name, expected);
  }
}

TEST(ImageReport, WithNoUsableGpuEveryCallNamesTheImagesPresentAndTheRemedy) {
  const bool has_gpu = cuda_device_count() > 0;
  if (has_gpu && expected_gpu_image() != "none") GTEST_SKIP() << "the GPU is usable";
  ImageReport report;
  const Status status = selected_image(Operator::bias_act, Device::cuda(), &report);
  std::vector<std::string> parts = names_of(report.present);
  if (has_gpu) {
    parts.insert(parts.end(), {"cuda:0", "compute capability", "FATOPS_CUDA_ARCHS"});
  } else {
    parts.emplace_back(report.present.count > 0 ? "nvidia-smi" : "this build has no GPU image");
  }
  EXPECT_TRUE(fails_with(status, Code::no_image, parts));

  // Nothing runs, so host memory can stand in for the GPU's.
  float memory[2] = {};
  const View x = dense_view(&memory[0], DType::f32, Device::cuda(), {1, 1, 1, 1});
  const View y = dense_view(&memory[1], DType::f32, Device::cuda(), {1, 1, 1, 1});
  EXPECT_TRUE(fails_with(bias_act(x, {}, {}, y, {}, {}), Code::no_image, parts));
  EXPECT_TRUE(fails_with(upfirdn2d(x, {}, {}, y, {}), Code::no_image, parts));
}

TEST(ImageReport, RefusesWrongArguments) {
  ImageReport report;
  EXPECT_TRUE(is_rejected(selected_image(Operator::bias_act, Device::cpu(), nullptr), "report must point to"));
  EXPECT_TRUE(is_rejected(selected_image(static_cast<Operator>(99), Device::cpu(), &report), "got 99"));
  if (cuda_device_count() == 0) return;
  EXPECT_TRUE(
      is_rejected(selected_image(Operator::bias_act, Device::cuda(cuda_device_count()), &report), "device index"));
}

}  // namespace
}  // namespace fatops::tests
