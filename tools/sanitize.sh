# Part of ./dev: the C++ tests of the host code and the CPU kernels, under sanitizers.

dev_sanitize() {
  local kind=${1:-} sanitizers folder
  case $kind in
    memory) sanitizers=address,undefined ;;
    threads) sanitizers=thread ;;
    *) die "sanitize takes memory or threads, got '$kind'" ;;
  esac
  has_header gtest/gtest.h || die "sanitize needs GoogleTest"
  folder=$(build_folder "sanitized-$kind")
  say "building with -fsanitize=$sanitizers"
  cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING -DFATOPS_CUDA_ARCHS=none -DFATOPS_BUILD_TESTS=ON \
    -DFATOPS_SANITIZERS="$sanitizers" -DFATOPS_WARNINGS_AS_ERRORS="$(on_if is_pinned)"
  cmake --build "$folder" --parallel "$(parallel_jobs)"
  # One test asks for more memory than there is.
  export ASAN_OPTIONS=allocator_may_return_null=1 TSAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
  ctest --test-dir "$folder" --output-on-failure --parallel "$(parallel_jobs)" --exclude-regex gpu "${@:2}"
}
