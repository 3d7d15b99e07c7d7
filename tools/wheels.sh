# Part of ./dev: the sdist, the wheels and the C++ package. Every Python builds in one CMake folder, which
# compiles the core once.

# A "t" marks a free-threaded build.
release_pythons=(3.10 3.11 3.12 3.13 3.14 3.15 3.13t 3.14t 3.15t)
x86_64_only_pythons=(3.7 3.8 3.9)

version_of() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2] + "t" * ("t" in sys.abiflags))'; }

python_package() {
  if [[ $1 == *t ]]; then echo "python=${1%t}.*=*_cp${1/./}"; else echo "python=$1"; fi
}

# Prints the path of an interpreter to build a wheel for.
python_of_version() {
  local version=$1 file=$root/build/environments/$1.yml
  if is_cross; then
    emulated_python "$version"
  elif [[ $version == "$(version_of python)" ]]; then
    echo "$prefix/bin/python"
  else
    mkdir -p "${file%/*}"
    sed "s/PYTHON/$(python_package "$version")/" "$root/tools/environments/wheel.yml" >"$file"
    file=$(folder_of_environment "$version" "$file")
    echo "$file/bin/python"
  fi
}

# Takes the interpreter, the folder to write to, and what to build.
run_backend() {
  # setuptools would ship whatever an earlier build left in its staging folders.
  rm -rf "$root"/build/{lib,bdist}.linux-* "$root"/python/fatops.egg-info
  env --chdir=/ --unset=PYTHONPATH "$1" -m build --no-isolation --skip-dependency-check --outdir "$2" "$3" "$root"
}

# The options of `wheel tags` for the pinned compilers' output.
tag_options() {
  local abi
  if is_cross; then
    abi=cp$(version_of "$1" | tr --delete .)
    printf '%s\n' --python-tag="${abi%t}" --abi-tag="$abi" --platform-tag="manylinux_2_28_$FATOPS_TARGET"
  else
    # Both spellings, since the pip that comes with an old Python knows only the second.
    echo "--platform-tag=manylinux_2_17_$(uname -m).manylinux2014_$(uname -m)"
  fi
}

build_wheel() {
  local archs=$1 destination=$2 interpreter=${3:-$prefix/bin/python} stage=$root/build/untagged-wheel packer tags
  # CMake makes the module for `interpreter`, so any Python can pack it.
  if is_cross; then packer=$prefix/bin/python; else packer=$interpreter; fi
  rm -rf "$stage"
  mkdir -p "$stage" "$destination"
  build "$archs" _native "$interpreter"
  FATOPS_CUDA_ARCHS=$archs FATOPS_BUILD_DIR=$(build_folder "$archs") \
    CMAKE_ARGS="${CMAKE_ARGS:-} -DPython_EXECUTABLE=${interpreter@Q}" quietly run_backend "$packer" "$stage" --wheel
  if is_pinned; then
    mapfile -t tags < <(tag_options "$interpreter")
    quietly python -m wheel tags --remove "${tags[@]}" "$stage"/*.whl
  fi
  mv "$stage"/*.whl "$destination"
}

# Shows a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || die "$output"
}

target() { echo "${FATOPS_TARGET:-$(uname -m)}"; }

dev_wheel() {
  local version interpreter
  for version; do
    [[ $version =~ ^3\.([7-9]|[1-9][0-9]t?)$ ]] || die "wheel takes Python versions such as 3.7 or 3.14t, got '$version'"
  done
  (($#)) || set -- "$(version_of python)"
  rm -f "$root"/dist/fatops-*_"$(target)".whl
  for version; do
    interpreter=$(python_of_version "$version")
    build_wheel "${FATOPS_CUDA_ARCHS:-all}" "$root/dist" "$interpreter"
  done
  say "wrote $(echo "$root"/dist/fatops-*_"$(target)".whl)"
}

dev_sdist() {
  local destination
  destination=$(realpath --canonicalize-missing "${1:-$root/dist}")
  rm -f "$destination"/fatops-[0-9]*.tar.gz
  quietly run_backend "$prefix/bin/python" "$destination" --sdist
  say "wrote $(echo "$destination"/fatops-[0-9]*.tar.gz)"
}

dev_package() {
  local archs=${FATOPS_CUDA_ARCHS:-all} folder name
  folder=$(build_folder "$archs")
  build "$archs" fatops_adapters "$(python_of_version "$(version_of python)")"
  name=libfatops-$(sed --quiet 's/^CMAKE_PROJECT_VERSION:STATIC=//p' "$folder/CMakeCache.txt")-linux-$(target)
  rm -rf "${folder:?}/$name"
  mkdir -p "$root/dist"
  quietly cmake --install "$folder" --component cpp --prefix "$folder/$name" --strip
  cp "$root/LICENSE" "$folder/$name"
  tar --create --gzip --file "$root/dist/$name.tar.gz" --owner 0 --group 0 --directory "$folder" "$name"
  say "wrote $root/dist/$name.tar.gz"
}

dev_release() {
  is_pinned || die "a release needs the pinned environment: put micromamba on the path and delete $prefix"
  if is_cross; then
    dev_wheel "${release_pythons[@]}"
  else
    dev_sdist "$root/dist"
    dev_wheel "${x86_64_only_pythons[@]}" "${release_pythons[@]}"
  fi
  dev_package
}
