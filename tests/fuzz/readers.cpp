// libFuzzer's entry into the fatbin, ELF, PE, COFF and archive readers. `tests/fuzz/run` builds and runs it.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "fatops/inspect.h"

namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

// Whatever the reader lists, the driver's rule must be able to choose from.
void choose_from(const fatops::FatbinReport& fatbin, void*) {
  require(fatbin.images.count >= 0 && fatbin.images.count <= fatops::ImageList::kCapacity);
  std::vector<const char*> names(fatbin.images.count);
  for (int32_t index = 0; index < fatbin.images.count; ++index) names[index] = fatbin.images.images[index].name;
  const int32_t capability = names.empty() ? 86 : fatbin.images.images[0].arch;
  int32_t chosen = 0;
  require(fatops::choose_image(names.data(), fatbin.images.count, capability, &chosen).ok());
  require(names.empty() == (chosen < 0));
}

void read_name(const char* name, void*) { require(std::strlen(name) <= 4096); }

void require_an_answer_or_a_refusal(const fatops::Status& status) {
  require(status.ok() || status.code == fatops::Code::invalid_argument);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  require_an_answer_or_a_refusal(fatops::for_each_fatbin(data, size, choose_from, nullptr));
  require_an_answer_or_a_refusal(fatops::for_each_needed_library(data, size, read_name, nullptr));
  return 0;
}
