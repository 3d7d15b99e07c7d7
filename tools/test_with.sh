# Part of ./dev: the Python tests under another Python and PyTorch, on the wheel that would be released for them.

dev_test_with() {
  local which=${1:-} interpreter version builder trial
  if [[ $which == oldest || $which == newest ]]; then
    interpreter=$(folder_of_environment "$which" "$root/tools/environments/$which.yml")/bin/python
  elif [[ -f $which && -x $which ]]; then
    interpreter=$(realpath --no-symlinks "$which")
  else
    die "test-with takes oldest, newest, or the path of a python with PyTorch and pytest, got '$which'"
  fi
  version=$(version_of "$interpreter")
  builder=$(python_of_version "$version")
  trial=$root/build/trials/$version
  rm -rf "$trial"
  build_wheel "$(local_archs)" "$trial" "$builder"
  python -m zipfile --extract "$trial"/*.whl "$trial/site"
  cd "$root" || exit
  PATH=${interpreter%/*}:$PATH PYTHONPATH=$trial/site exec "$interpreter" -m pytest "${@:2}"
}
