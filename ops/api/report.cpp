#include <cstdio>
#include <cstring>
#include <memory>

#include "core/checks.h"
#include "core/cpu_isa.h"
#include "core/gpu.h"
#include "fatops/image.h"
#include "fatops/inspect.h"

namespace fatops {
namespace {

using namespace detail;

Image cpu_image(Isa isa) {
  Image image;
  copy_text(isa_name(isa), image.name, sizeof(image.name));
  return image;
}

void append(ImageList& list, const Image& image) {
  if (list.count < ImageList::kCapacity) list.images[list.count++] = image;
}

void read_processor_name(char (&name)[256]) {
  copy_text("CPU", name, sizeof(name));
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen("/proc/cpuinfo", "re"), std::fclose);
  char line[512];
  while (file != nullptr && std::fgets(line, sizeof(line), file.get()) != nullptr) {
    if (std::sscanf(line, "model name : %255[^\n]", name) == 1) return;
  }
}

void report_cpu(ImageReport& report) {
  for (const Isa isa : compiled_isas()) append(report.present, cpu_image(isa));
  const IsaChoice choice = chosen_isa();
  report.image = cpu_image(choice.isa);
  read_processor_name(report.device_name);
  copy_text(choice.forced ? "FATOPS_CPU_ISA asks for it" : "the widest instruction set that this processor runs",
            report.reason, sizeof(report.reason));
}

void report_gpu(Operator op, Device device, ImageReport& report) {
  report.present = to_public(own_images());
  const DeviceScope scope(device);
  const Gpu& gpu = loaded_gpu(op, device.index);
  report.image = gpu.image;
  copy_text(gpu.name.c_str(), report.device_name, sizeof(report.device_name));
  copy_text(gpu.reason.c_str(), report.reason, sizeof(report.reason));
}

}  // namespace

Status selected_image(Operator op, Device device, ImageReport* report) {
  return guarded("selected_image", [&] {
    if (report == nullptr) reject("report must point to an ImageReport, got null");
    expect_in_range("op", static_cast<int>(op), 0, kOperatorCount - 1);
    *report = {};
    device.is_cuda() ? report_gpu(op, device, *report) : report_cpu(*report);
  });
}

Status confirm_image(Operator op, Device device) {
  ImageReport report;
  if (const Status status = selected_image(op, device, &report); !status.ok()) return status;
  return guarded("confirm_image", [&] {
    if (!device.is_cuda()) reject("device must be a GPU, got ", device);
    const DeviceScope scope(device);
    const int expected = (1 + static_cast<int>(GpuImage::from_name(report.image.name).suffix)) * kMarkerUnit;
    if (const int written = launch_marker(op); written != expected) {
      fail(Code::runtime_error, "the marker kernel of ", report.image.name, " writes ", expected, ", got ", written);
    }
  });
}

int32_t cuda_device_count() { return gpu_count(); }

int32_t cuda_toolkit_version() { return toolkit_version(); }

const char* version() { return FATOPS_VERSION; }

}  // namespace fatops
