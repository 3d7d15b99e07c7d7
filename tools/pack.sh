# Part of ./dev: one archive of builds and their tests, for a GPU machine with no network and no compiler.

# The C++ programs reach every build through the same interface, so the first build's serve them all.
pack_programs() {
  local folder=$1 stage=$2 program
  mkdir -p "$stage"/{bin,lib}
  for program in "$folder"/tests/cpp/* "$folder"/bench/*; do
    [[ -f $program && -x $program ]] || continue
    strip -o "$stage/bin/${program##*/}" "$program"
    ldd "$program" | awk '$1 ~ /^lib(gtest|gmock|benchmark|stdc\+\+|gcc_s)/ { print $1, $3 }' |
      while read -r name path; do strip -o "$stage/lib/$name" "$path"; done
  done
}

dev_pack() {
  (($#)) || set -- "${FATOPS_CUDA_ARCHS:-all}"
  local stage=$root/build/fatops-pack archive=$root/dist/fatops-pack.tar.gz archs bytes
  rm -rf "$stage" "$archive"
  mkdir -p "$stage/tests" "$root/dist"
  for archs; do build_wheel "$archs" "$stage/builds/$(build_name "$archs")"; done
  build "$1" all
  pack_programs "$(build_folder "$1")" "$stage"
  build_name "$1" >"$stage/default-build"
  cp -R "$root/tests/python" "$stage/tests/"
  # The tests run the examples in the README and the docs, and compare the performance page with its results.
  cp -R "$root"/{pyproject.toml,README.md,docs,bench,examples} "$stage/"
  cp "$root/tools/run_pack.sh" "$stage/run"

  tar --create --gzip --file "$archive" --exclude=__pycache__ --directory "$root/build" fatops-pack
  bytes=$(stat --format=%s "$archive")
  say "wrote $archive ($((bytes / 1000000)) MB); unpack it and run: fatops-pack/run [BUILD]"
}
