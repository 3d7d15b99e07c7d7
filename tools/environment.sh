# Part of ./dev: makes and enters .env, which is the pinned conda environment if it can be, and a venv otherwise.

prefix=$root/.env
stamp=$prefix/made-from

is_pinned() { [[ -d $prefix/conda-meta ]]; }

# Set by `./dev aarch64`.
is_cross() { [[ ${FATOPS_TARGET:-} ]]; }

find_conda() { type -P micromamba || type -P mamba || type -P conda || true; }

# An environment holds absolute paths, so one that has moved is as stale as one made from an older file.
recipe() {
  echo "${1:-$prefix}"
  cat "${2:-$root/environment.yml}"
}

make_conda_environment() {
  local folder=$1 file=$2 conda
  conda=$(find_conda)
  [[ $conda ]] || die "making $folder needs micromamba, mamba or conda on the path"
  say "making $folder from ${file#"$root"/}; this happens once"
  if [[ $conda == */micromamba ]]; then
    "$conda" create --yes --quiet --prefix "$folder" --file "$file" >&2
  else
    CONDA_ALWAYS_YES=true "$conda" env create --quiet --prefix "$folder" --file "$file" >&2
  fi
}

# Prints build/environments/`name`, which is made anew when `file` has changed or the checkout has moved.
folder_of_environment() {
  local folder=$root/build/environments/$1 file=$2
  if ! recipe "$folder" "$file" | cmp --silent - "$folder/made-from"; then
    rm -rf "$folder"
    make_conda_environment "$folder" "$file"
    recipe "$folder" "$file" >"$folder/made-from"
  fi
  echo "$folder"
}

make_venv() {
  [[ $(type -P python3) ]] || die "needs micromamba, mamba or conda on the path, or else python3"
  [[ $(type -P "${CXX:-c++}") ]] || die "needs micromamba, mamba or conda on the path, or else a C++17 compiler"
  say "found no micromamba, mamba or conda, so making a venv in $prefix; this happens once"
  python3 -m venv "$prefix"
  "$prefix/bin/python" -m pip install --quiet 'setuptools>=61' wheel build 'cmake>=3.24' ninja 'pybind11>=2.13' \
    numpy torch scikit-image matplotlib pytest pytest-xdist ruff mypy 'clang-format==22.*' \
    'apache-tvm-ffi>=0.1; python_version >= "3.8"'
}

make_environment() {
  # CMake's caches name the compilers of the environment that is going.
  rm -rf "$prefix" "$root"/build/*/CMakeCache.txt
  if [[ $(find_conda) ]]; then make_conda_environment "$prefix" "$root/environment.yml"; else make_venv; fi
  recipe >"$stamp"
}

has_header() { is_pinned || "${CXX:-c++}" -std=c++17 -x c++ -E - <<<"#include <$1>" &>/dev/null; }

can_build_benchmarks() {
  is_pinned || { pkg-config --atleast-version=1.8 benchmark 2>/dev/null && has_header nlohmann/json.hpp; }
}

has_nvcc() {
  local nvcc
  nvcc=$(PATH=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin type -P "${CUDACXX:-nvcc}") || return
  [[ $("$nvcc" --version) =~ release\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 12))
}

say_what_a_venv_lacks() {
  say "using the system's compilers: wheels get no manylinux tag, and only CUDA 12.8 or 12.9 builds every image"
  has_nvcc || say "no nvcc 12 or later: the build has no GPU image"
  has_header gtest/gtest.h || say "no GoogleTest: the C++ tests are left out"
  can_build_benchmarks || say "no Google Benchmark 1.8 with nlohmann/json: the C++ benchmarks are left out"
  [[ $(type -P ccache) ]] || say "no ccache: every build folder compiles from scratch"
  say "for the pinned toolchain, put micromamba on the path and delete $prefix"
}

# Lets clones in different folders share one cache. conda writes its prefix into the compilers, so their contents
# differ between clones and their packages' names identify them instead. That covers nvcc's -ccbin too.
share_ccache_between_clones() {
  local packages
  packages=$(cd "$1/conda-meta" && echo {gxx_impl,binutils_impl,sysroot}_* cuda-nv{cc,vm}-*)
  export CCACHE_COMPILERCHECK="string:$packages" CCACHE_IGNOREOPTIONS='-ccbin=*'
}

# A worktree's .env may be a link to another checkout's. Only its owner remakes that, so a stale link is replaced.
follow_linked_environment() {
  [[ -L $prefix ]] || return 0
  local target
  target=$(realpath --canonicalize-missing "$prefix")
  if recipe "$target" | cmp --silent - "$stamp"; then prefix=$target; else rm "$prefix"; fi
}

# Links the wheel's .pth file into a folder where Python reads it. The pinned environment may be another checkout's, so
# there that is a user's site-packages of this checkout's own, which also hides the real one.
link_pth_file() {
  local folders=("$prefix"/lib/python3.*/site-packages) folder
  folder=${folders[-1]}
  if is_pinned; then
    export PYTHONUSERBASE=$root/build/python-user
    unset PYTHONNOUSERSITE
    folder=$(realpath "$folder")
    folder=$PYTHONUSERBASE/lib/${folder##*/lib/}
  fi
  [[ -e $folder/fatops-run.pth ]] || { mkdir -p "$folder" && ln -sf "$root/python/fatops-run.pth" "$folder"; }
}

enter_environment() {
  follow_linked_environment
  recipe | cmp --silent - "$stamp" || make_environment
  export PATH=$prefix/bin:$PATH PYTHONPATH=$root/python CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  link_pth_file
  if is_pinned; then
    CXX=$prefix/bin/$(uname -m)-conda-linux-gnu-g++
    export CC=${CXX%g++}gcc CXX CUDACXX=$prefix/bin/nvcc CMAKE_PREFIX_PATH=$prefix
    share_ccache_between_clones "$prefix"
  else
    say_what_a_venv_lacks
  fi
}
