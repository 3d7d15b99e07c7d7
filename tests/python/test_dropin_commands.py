"""`fatops run`, `enable` and `disable`, in real processes."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import fatops

FATOPS_PARENT = str(Path(fatops.__file__).parent.parent)
PTH_FILE = Path(FATOPS_PARENT, "fatops-run.pth")
# Finding the module is enough, and spares each process the import of PyTorch.
PROBE = "import importlib.util; print(importlib.util.find_spec('MultiScaleDeformableAttention') is not None)"


@pytest.fixture
def shell(tmp_path):
    def run(*words, path=(FATOPS_PARENT,)):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
        command = list(map(str, words))
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run


@pytest.fixture
def fatops_run(shell):
    return lambda *words, **options: shell(sys.executable, "-m", "fatops", "run", *words, **options)


@pytest.mark.parametrize("target", [["show.py"], ["-m", "show"]])
def test_arguments_and_exit_status_pass_untouched(fatops_run, tmp_path, target):
    (tmp_path / "show.py").write_text("import json, sys; print(json.dumps([__name__, *sys.argv[1:]])); sys.exit(7)")
    arguments = ["--", "-h", "--version", "-m", "x", "--list", "--", "", "two words", "--lr=1", "-1"]
    result = fatops_run(*target, *arguments)
    assert (json.loads(result.stdout), result.returncode) == (["__main__", *arguments], 7)


def test_reaches_spawned_children(fatops_run, tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing\n"
        "def work():\n"
        "    import MultiScaleDeformableAttention, fatops\n"
        "    print(fatops.dropin.replaced())\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    result = fatops_run("train.py")
    assert result.stdout == "['MultiScaleDeformableAttention']\n", result.stderr


def test_reaches_torchrun_workers(fatops_run, tmp_path):
    (tmp_path / "train.py").write_text(PROBE)
    result = fatops_run("torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1", "--master_port=0", "train.py")
    assert result.stdout.count("True") == 2, result.stderr


@pytest.mark.parametrize("mode", [0o644, 0o755])
def test_runs_shell_scripts(fatops_run, tmp_path, mode):
    (tmp_path / "train.sh").write_text(f'#!/bin/sh\n"{sys.executable}" -c "{PROBE}"')
    (tmp_path / "train.sh").chmod(mode)
    assert fatops_run("train.sh").stdout == "True\n"


@pytest.mark.skipif(not PTH_FILE.is_file(), reason="fatops-run.pth does not lie beside the package")
def test_a_script_that_overwrites_the_python_path_keeps_the_hook(fatops_run, shell, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    shutil.copy(PTH_FILE, next(tmp_path.glob("venv/lib/*/site-packages")))
    starts = ["PYTHONPATH=. venv/bin/python", "unset PYTHONPATH; venv/bin/python", "venv/bin/python -I"]
    (tmp_path / "train.sh").write_text("".join(f'{start} -c "{PROBE}"\n' for start in starts))
    assert fatops_run("train.sh").stdout.split() == ["True", "True", "False"]
    assert shell("sh", "train.sh").stdout.split() == ["False"] * 3


def test_skipped_names_and_aliases_reach_children(fatops_run):
    names = ["MultiScaleDeformableAttention", "correlation_cuda", "mine", "flowprojection_cuda"]
    child = f"from importlib.util import find_spec; print(*(bool(find_spec(name)) for name in {names}))"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    result = fatops_run("--skip", names[0], f"--skip={names[1]}", f"--alias=mine={names[0]}", "-c", parent)
    assert result.stdout == "False False True True\n", result.stderr


def test_enable_in_code_reaches_children_that_cannot_find_fatops(shell):
    child = "import fatops; print(fatops.dropin.is_enabled())"
    code = f"import sys; sys.path.append({FATOPS_PARENT!r}); import fatops, subprocess; fatops.dropin.enable(); "
    result = shell(sys.executable, "-c", f"{code}subprocess.run([sys.executable, '-c', {child!r}])", path=[])
    assert result.stdout == "True\n", result.stderr


def test_a_users_sitecustomize_still_runs(fatops_run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("owner = 'user'")
    code = f"import sys; print(sys.modules['sitecustomize'].owner); {PROBE}"
    result = fatops_run("-c", code, path=[FATOPS_PARENT, tmp_path / "site"])
    assert (result.stdout, result.stderr) == ("user\nTrue\n", "")


def test_an_unrelated_start_loads_next_to_nothing(fatops_run, shell):
    code = "import sys; print(*sys.modules)"
    standard = shell(sys.executable, "-c", f"import __future__, types, warnings; {code}").stdout.split()
    added = set(fatops_run("-c", code).stdout.split()) - {*standard, "sitecustomize"}
    ours = {name for name in added if not name.startswith("importlib")}
    assert ours == {f"fatops.dropin._{stem}" for stem in ("builds", "choices", "hook", "loaders", "names", "originals")}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "expected something to run"),
        (["absent.py"], "absent.py is neither"),
        (["--lr"], "got --lr"),
        (["--skip"], "expected a name after --skip"),
        (["--alias", "mine", "-c", ""], "got 'mine='"),
    ],
)
def test_run_explains_mistakes(fatops_run, words, message):
    result = fatops_run(*words)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_run_lists_the_names(fatops_run):
    assert [line.split()[0] for line in fatops_run("--list").stdout.splitlines()] == list(fatops.dropin.served())


def test_enable_and_disable_an_environment(shell, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    target = tmp_path / "a user's --target"
    shutil.copytree(Path(fatops.__file__).parent, target / "fatops", copy_function=os.symlink)
    shutil.rmtree(target / "fatops/dropin")
    shutil.copytree(Path(fatops.dropin.__file__).parent, target / "fatops/dropin")

    def command(name):
        return shell(python, "-m", "fatops", name, path=[target, Path(np.__file__).parent.parent]).stdout

    def probe():
        result = shell(python, "-c", PROBE, path=[])
        return result.stdout + result.stderr

    assert probe() == "False\n"
    assert "MultiScaleDeformableAttention" in command("enable")
    assert probe() == "True\n"
    assert "Removed" in command("disable")
    assert probe() == "False\n"
    assert "not enabled" in command("disable")

    assert "Wrote" in command("enable")
    shutil.rmtree(target)
    assert probe() == "False\n"
