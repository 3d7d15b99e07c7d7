"""Ctrl-C ends every command by its signal and in silence, and leaves no process and no half-written file."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fatops._files import write_whole

# A module that says which process imports it, and then hangs in the worst way: it swallows a KeyboardInterrupt.
STUCK = """
import os, time
os.symlink(str(os.getpid()), os.path.join(os.path.dirname(__file__), "stuck"))
for _ in range(120):
    try:
        time.sleep(1)
    except KeyboardInterrupt:
        pass
"""
COMMANDS = {"demo": ("matplotlib", []), "bench": ("torch", ["--quick", "--json", "out.json"]), "doctor": ("torch", [])}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except OSError:
        return True


@pytest.fixture
def start(tmp_path):
    """Starts a command as a shell's foreground job, in an empty folder that also takes its temporary files."""
    (tmp_path / "work").mkdir()
    paths = os.pathsep.join([str(tmp_path), *map(os.path.abspath, sys.path)])
    started = []

    def run(*words, stdout=subprocess.DEVNULL):
        process = subprocess.Popen(
            [sys.executable, "-m", "fatops", *words],
            cwd=tmp_path / "work",
            env={**os.environ, "PYTHONPATH": paths, "TMPDIR": str(tmp_path / "work")},
            stdout=stdout,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process

    yield run
    for process in started:
        process.kill()
        process.wait()


def assert_ended_by(process, number):
    assert (process.communicate(timeout=30)[1], process.returncode) == (b"", -number)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_a_stuck_command_ends_with_its_children(start, tmp_path, command, send, number):
    module, options = COMMANDS[command]
    (tmp_path / f"{module}.py").write_text(STUCK)
    process = start(command, *options)
    wait_for((tmp_path / "stuck").is_symlink)
    send(process.pid, number)
    assert_ended_by(process, number)
    wait_for(lambda: has_ended(os.readlink(tmp_path / "stuck")))
    assert not list((tmp_path / "work").iterdir())


def test_run_leaves_the_signal_to_the_program(start):
    process = start("run", "sh", "-c", "trap 'exit 7' INT; echo; while :; do sleep 0.1; done", stdout=subprocess.PIPE)
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    assert (process.communicate(timeout=30)[1], process.returncode) == (b"", 7)


def test_inspect_ends_in_silence(start, tmp_path):
    (tmp_path / "nothing").mkdir()
    process = start("inspect", *["../nothing"] * 20_000, stdout=subprocess.PIPE)  # More than the pipe holds.
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    assert_ended_by(process, signal.SIGINT)


def test_a_closed_pipe_ends_a_command_in_silence(start):
    reader, writer = os.pipe()
    os.close(reader)
    process = start("run", "--list", stdout=writer)
    os.close(writer)
    assert_ended_by(process, signal.SIGPIPE)


def test_an_interrupt_waits_for_the_last_file(tmp_path, monkeypatch):
    rename = Path.replace

    def interrupted(path, target):
        if target.name == "plot":
            os.kill(os.getpid(), signal.SIGINT)
        rename(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_whole({tmp_path / "plot": b"1", tmp_path / "page": b"2"})
    finally:
        signal.signal(signal.SIGINT, usual)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"plot": b"1", "page": b"2"}
