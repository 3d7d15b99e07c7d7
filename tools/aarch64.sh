# Part of ./dev: cross-building for aarch64 on x86-64, and running the result under qemu.

googletest=/usr/src/googletest

# Takes a folder, and pip's options and packages.
install_for_arm() {
  python -m pip install --quiet --root-user-action ignore --no-deps --no-compile --only-binary :all: \
    --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 --target "$@" >&2
}

# Gives nvcc the folder in which it looks for an Arm target. Only the runtime library differs from x86-64's.
add_arm_cuda_target() {
  local targets=$1/targets stage=$1/targets/staged
  [[ ! -d $targets/sbsa-linux ]] || return 0
  rm -rf "$stage"
  install_for_arm "$stage" 'nvidia-cuda-runtime==13.0.*'
  ln -s ../x86_64-linux/{bin,include,nvvm} nvidia/cu13/lib "$stage"
  ln -s libcudart.so.13 "$stage/lib/libcudart.so"
  mv "$stage" "$targets/sbsa-linux"
}

enter_cross_environment() {
  local folder
  { [[ $(uname -m) == x86_64 ]] && is_pinned; } ||
    die "aarch64 cross-builds on x86-64, with micromamba, mamba or conda. On an Arm machine, run: pip install ."
  folder=$(folder_of_environment aarch64 "$root/tools/environments/aarch64.yml")
  add_arm_cuda_target "$folder"
  CXX=$folder/bin/aarch64-conda-linux-gnu-g++
  export FATOPS_TARGET=aarch64 CC=${CXX%g++}gcc CXX CUDACXX=$folder/bin/nvcc PATH=$folder/bin:$PATH \
    CMAKE_TOOLCHAIN_FILE=$root/tools/environments/aarch64.cmake FATOPS_EMULATOR=$folder/bin/qemu-execve-aarch64 \
    QEMU_LD_PREFIX=$folder/aarch64-conda-linux-gnu/sysroot
  share_ccache_between_clones "$folder"
}

# Prints a program that runs an Arm build of that Python, which has NumPy to try the wheel with.
emulated_python() {
  local file=$root/build/environments/aarch64-$1.yml folder site
  printf 'channels: [conda-forge, nodefaults]\ndependencies: [%s]\n' "$(python_package "$1")" >"$file"
  folder=$(CONDA_SUBDIR=linux-aarch64 CONDA_OVERRIDE_GLIBC=2.28 folder_of_environment "aarch64-$1" "$file")
  site=$folder/lib/python$1/site-packages
  [[ -d $site/numpy ]] || install_for_arm "$site" --python-version "${1%t}" --abi "cp${1/./}" numpy
  printf '#!/bin/sh\nexec "%s" -L "%s" "%s" "$@"\n' "$FATOPS_EMULATOR" "$QEMU_LD_PREFIX" "$folder/bin/python" \
    >"$folder/bin/emulated-python"
  chmod +x "$folder/bin/emulated-python"
  echo "$folder/bin/emulated-python"
}

aarch64_test() {
  local archs=${FATOPS_CUDA_ARCHS:-none} folder jobs
  [[ -d $googletest ]] || die "aarch64 test needs GoogleTest's sources, from Debian's or Ubuntu's googletest"
  folder=$(build_folder "$archs")
  say "building for aarch64 with FATOPS_CUDA_ARCHS=$archs"
  cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING -DFATOPS_CUDA_ARCHS="$archs" -DFATOPS_BUILD_TESTS=ON \
    -DFATOPS_GOOGLETEST_SOURCES="$googletest" -DFATOPS_WARNINGS_AS_ERRORS=ON
  jobs=$(parallel_jobs)
  cmake --build "$folder" --target fatops_tests fatops_c_test --parallel "$jobs"
  "$FATOPS_EMULATOR" "$folder/tests/c/fatops_c_test"
  seq 0 $((jobs - 1)) | xargs --max-procs "$jobs" -I SHARD_NUMBER \
    env GTEST_TOTAL_SHARDS="$jobs" GTEST_SHARD_INDEX=SHARD_NUMBER \
    "$FATOPS_EMULATOR" "$folder/tests/cpp/fatops_tests" --gtest_brief=1 --gtest_filter='-Gpu/*' "$@"
  say "passed under qemu, not on Arm hardware"
}

dev_aarch64() {
  [[ ${1:-} =~ ^(test|wheel|package|release|run)$ ]] ||
    die "aarch64 takes test, wheel, package, release or run, got '${1:-}'"
  enter_cross_environment
  if [[ $1 == test ]]; then aarch64_test "${@:2}"; else "dev_$1" "${@:2}"; fi
}
