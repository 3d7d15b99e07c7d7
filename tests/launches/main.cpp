// Calls every operator on thousands of random problems, and lists the launches.
#include <cstdio>
#include <cstdlib>
#include <string>

#include "dry_device.h"
#include "trial.h"

namespace fatops::launches {
namespace {

constexpr unsigned kProblems = 3000;

int call_everything() {
  int failures = 0;
  for (const Caller* caller = Caller::last; caller != nullptr; caller = caller->previous) {
    for (unsigned seed = 0; seed < kProblems; ++seed) {
      try {
        Trial trial(seed);
        is_cublas_installed = seed % 4 != 0;
        caller->call(trial);
      } catch (const Exception& error) {
        std::fprintf(stderr, "seed %u: %s\n", seed, error.what());
        ++failures;
      }
    }
  }
  return failures;
}

}  // namespace
}  // namespace fatops::launches

int main(int argc, char** argv) {
  using namespace fatops;
  if (argc != 4) {
    std::fputs("usage: fatops_launches IMAGE MULTIPROCESSORS SHARED_BYTES_PER_BLOCK\n", stderr);
    return 2;
  }
  launches::described_gpu() = {detail::GpuImage::from_name(argv[1]).to_public(), "described", "described",
                               std::stoi(argv[2]), std::stoi(argv[3])};
  const int failures = launches::call_everything();
  launches::print_launches();
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
