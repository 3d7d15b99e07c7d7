# Part of ./dev: the formatters, linters and type checker. All of them run, so that one pass shows every finding.

# Tracked and new files; git still lists one that has been deleted but not staged.
project_files() {
  local file
  git ls-files --cached --others --exclude-standard | while read -r file; do
    if [[ -f $file ]]; then echo "$file"; fi
  done
}

lint_with() {
  local name=$1
  shift
  say "$name"
  "$@" || failed_linters+=("$name")
}

clang_tidy() {
  local archs
  archs=$(local_archs)
  configure "$archs" >/dev/null && python tools/clang_tidy.py --jobs "$(parallel_jobs)" "$(build_folder "$archs")" "$@"
}

dev_lint() {
  local file files=() cpp_files=() python_files=() shell_files=() workflows=() failed_linters=()
  for file; do
    [[ -f $file ]] || die "lint takes files, got '$file'"
    files+=("$(realpath --relative-to="$root" "$file")")
  done
  cd "$root" || exit
  if (($# == 0)); then mapfile -t files < <(project_files); fi
  ((${#files[@]})) || die "lint found no files: name some, or run it in a git checkout"
  for file in "${files[@]}"; do
    case $file in
      *.h | *.c | *.cpp | *.cuh | *.cu) cpp_files+=("$file") ;;
      *.py | *.pyi) python_files+=("$file") ;;
      *.sh | dev | .ci/run) shell_files+=("$file") ;;
      .github/workflows/*.yml) workflows+=("$file") ;;
    esac
  done

  if ((${#python_files[@]})); then
    lint_with "ruff check" ruff check --quiet "${python_files[@]}"
    lint_with "ruff format" ruff format --quiet --diff "${python_files[@]}"
    lint_with mypy env --unset=PYTHONPATH mypy
  fi
  if ((${#cpp_files[@]})); then lint_with clang-format clang-format --dry-run --Werror "${cpp_files[@]}"; fi
  if ((${#python_files[@]} + ${#cpp_files[@]})); then lint_with layers python tools/layers.py; fi
  if is_pinned; then
    # The parts of ./dev are checked through it, where their shared variables are defined.
    if ((${#shell_files[@]})); then
      lint_with shellcheck shellcheck --external-sources --check-sourced dev .ci/run tools/run_pack.sh
    fi
    if ((${#workflows[@]})); then lint_with actionlint actionlint "${workflows[@]}"; fi
    if ((${#cpp_files[@]})); then lint_with clang-tidy clang_tidy "${cpp_files[@]}"; fi
  else
    say "shellcheck, actionlint and clang-tidy are left out: they come with the pinned environment"
  fi
  ((${#failed_linters[@]} == 0)) || die "findings from: ${failed_linters[*]}"
}
