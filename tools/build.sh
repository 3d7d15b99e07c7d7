# Part of ./dev: one CMake folder for each choice of GPU images, shared by development builds and wheels.

# With no GPU one architecture is still compiled, so that the path through a missing driver is the real one.
local_archs() {
  if [[ ${FATOPS_CUDA_ARCHS:-} ]]; then
    echo "$FATOPS_CUDA_ARCHS"
  elif ! has_nvcc; then
    echo none
  elif [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]]; then
    echo native
  else
    echo 80
  fi
}

build_name() { echo "${1//[^A-Za-z0-9.+-]/_}"; }

build_folder() { echo "$root/build/${FATOPS_TARGET:+$FATOPS_TARGET-}$(build_name "$1")"; }

on_if() { if "$@"; then echo ON; else echo OFF; fi; }

parallel_jobs() { cmake -P "$root/cmake/Jobs.cmake"; }

# Warnings are errors only under the pinned compilers, since another's new warning is no reason to refuse a user.
configure() {
  local archs=$1 interpreter=${2:-$prefix/bin/python} checks
  if is_cross; then
    checks=(-DFATOPS_BUILD_TESTS="$(on_if test -d "$googletest")" -DFATOPS_GOOGLETEST_SOURCES="$googletest")
  else
    checks=(-DFATOPS_BUILD_TESTS="$(on_if has_header gtest/gtest.h)" -DFATOPS_BUILD_BENCH="$(on_if can_build_benchmarks)")
  fi
  cmake -S "$root" -B "$(build_folder "$archs")" -G Ninja --log-level=WARNING -DFATOPS_CUDA_ARCHS="$archs" \
    -DFATOPS_BUILD_PYTHON=ON -DPython_EXECUTABLE="$interpreter" -DFATOPS_WARNINGS_AS_ERRORS="$(on_if is_pinned)" \
    "${checks[@]}"
}

build() {
  local archs=$1 target=$2 interpreter=${3:-}
  say "building with FATOPS_CUDA_ARCHS=$archs${interpreter:+ for $("$interpreter" --version)}"
  configure "$archs" "$interpreter"
  cmake --build "$(build_folder "$archs")" --target "$target" --parallel "$(parallel_jobs)"
}

# Also puts the module and the library into python/fatops, which is on PYTHONPATH.
build_in_place() {
  local archs=$1 target=$2
  build "$archs" "$target"
  # Installing compares whole seconds, which cannot tell two folders' libraries apart.
  CMAKE_INSTALL_ALWAYS=1 \
    cmake --install "$(build_folder "$archs")" --component python --prefix "$root/python" >/dev/null
}
