#!/usr/bin/env bash
# The `run` script of the archive that `./dev pack` writes.
set -euo pipefail
shopt -s nullglob

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
python=${PYTHON:-python3}

usage() {
  cat <<END
usage: run [BUILD] [STEPS...]

BUILD is one of: $(cd "$here/builds" && echo *)
STEPS are any of: demo cpp python (the default three), stress, bench, install,
and memcheck, racecheck, initcheck or synccheck, which need compute-sanitizer

Needs the Python version that the wheel names, with torch, pytest, pytest-xdist, scikit-image and matplotlib.
The wheel goes into $here/site/BUILD, and the demo's picture into the current folder.
FATOPS_EXPECT_IMAGE is the image that the tests must see, such as sm_90a, or none for a GPU that no image fits.
PYTHON, PYTEST_ADDOPTS and GTEST_FILTER are honoured.
END
}

install_wheel() {
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --upgrade --disable-pip-version-check \
    --target "$site" "$here/builds/$build"/*.whl
}

# Preloading beats any search path that the build left in the program.
run_program() {
  LD_LIBRARY_PATH=$here/lib:${LD_LIBRARY_PATH:-/usr/lib} LD_PRELOAD=$(echo "$site"/fatops/libfatops.so.*) "$@"
}

step_install() { echo "export PYTHONPATH=$site"; }

step_demo() { "$python" -m fatops demo; }

# Status 77 says that this processor lacks the instruction set.
step_cpp() {
  local isa status=0
  if [[ ${FATOPS_EXPECT_IMAGE:-} == none ]]; then export GTEST_FILTER=${GTEST_FILTER:--Gpu/*}; fi
  run_program "$here/bin/fatops_tests" --gtest_brief=1 || status=1
  for isa in baseline avx2; do
    FATOPS_CPU_ISA=$isa run_program "$here/bin/fatops_tests" --gtest_brief=1 --gtest_filter='Cpu/*' ||
      (($? == 77)) || status=1
  done
  return "$status"
}

# Calls that CUDA refuses are no faults of a kernel, and some tests make them on purpose.
sanitize() {
  run_program compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no \
    "$here/bin/fatops_tests" --gtest_filter="${GTEST_FILTER:-Gpu/*}"
}

step_memcheck() { sanitize memcheck; }
# It can lose track of launches from several threads at once, and then fails or never ends. One more test reaches
# cuBLAS kernels in which it reports hazards, as it does when torch.bmm calls them; a filter by kernel name crashes it.
step_racecheck() { GTEST_FILTER=${GTEST_FILTER:-Gpu/*-*Threads*:*WithGroupsOverManyPixels*} sanitize racecheck; }
step_initcheck() { sanitize initcheck; }
step_synccheck() { sanitize synccheck; }

step_python() { (cd "$here" && "$python" -m pytest --quiet --numprocesses auto --maxprocesses 8); }

# One process, since these tests take the GPU's whole memory and time it.
stress() { (cd "$here" && "$python" -m pytest --quiet -m stress tests/python/stress "$@"); }

# The later runs reach the kernels that a GPU with tensor cores, and a machine with cuBLAS, would not choose.
step_stress() {
  local skipped
  stress || return
  for skipped in tensor_cores tensor_cores,cublas; do
    FATOPS_SKIP_VARIANTS=$skipped stress -k '(beyond or each_thread) and (conv or filtered_lrelu)' || return
  done
}

step_bench() {
  local program
  for program in "$here"/bin/*bench*; do run_program "$program" || return; done
}

build=$(<"$here/default-build")
if [[ ${1:-} && -d $here/builds/$1 ]]; then
  build=$1
  shift
fi
(($#)) || set -- demo cpp python
for step; do
  if ! declare -F "step_$step" >/dev/null; then
    usage >&2
    exit 2
  fi
done

site=$here/site/$build
install_wheel
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
if [[ $build =~ ^([0-9]+[af]?)-virtual$ ]]; then
  export FATOPS_EXPECT_IMAGE=${FATOPS_EXPECT_IMAGE:-compute_${BASH_REMATCH[1]}}
fi

failed=""
for step; do
  echo "== $build: $step"
  "step_$step" || failed+=" $step"
done
echo "== $build: ${failed:+failed:}${failed:-passed}"
[[ -z $failed ]]
