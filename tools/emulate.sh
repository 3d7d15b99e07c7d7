# Part of ./dev: the C++ tests of the CUDA kernels, run on the CPU under sanitizers. See tests/emulator/README.md.

dev_emulate() {
  local arch=90 folder order failed=""
  local -A runs
  if [[ ${1:--} != -* ]]; then
    arch=$1
    shift
  fi
  [[ $arch =~ ^(50|75|80|90)$ ]] || die "emulate's ARCH must be 50, 75, 80 or 90, got '$arch'"
  [[ $(uname -m) == x86_64 ]] || die "emulate needs an x86-64 processor"
  has_header gtest/gtest.h || die "emulate needs GoogleTest"
  folder=$(build_folder "emulated-$arch")
  say "building the kernels for an emulated sm_$arch"
  cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING -DFATOPS_CUDA_ARCHS=none -DFATOPS_BUILD_TESTS=ON \
    -DFATOPS_EMULATED_ARCH="$arch" -DFATOPS_WARNINGS_AS_ERRORS="$(on_if is_pinned)"
  cmake --build "$folder" --target fatops_emulated_tests --parallel "$(parallel_jobs)"
  if [[ $* != *--gtest_filter* ]]; then
    local -x FATOPS_EMULATED_LAUNCHES=$folder/launched.txt
    rm -f "$FATOPS_EMULATED_LAUNCHES"
  fi
  for order in ${FATOPS_EMULATED_ORDER:-forward reverse}; do
    FATOPS_EMULATED_ORDER=$order "$folder/tests/emulator/fatops_emulated_tests" --gtest_filter='Gpu/*:Emulator*' "$@" \
      &>"$folder/$order.log" &
    runs[$order]=$!
  done
  for order in "${!runs[@]}"; do
    wait "${runs[$order]}" || failed+=" $order"
    cat "$folder/$order.log"
  done
  [[ -z $failed ]] || die "failed on an emulated sm_$arch, not on a GPU, in the order:$failed"
  say "passed on an emulated sm_$arch, not on a GPU"
}
