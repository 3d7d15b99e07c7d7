"""The wheel's public API against its record, api.txt, which `./dev api` writes."""

import subprocess
import sys

import pytest

import fatops.nn

BIAS_ACT = "python fatops.bias_act(x, b=None, dim=1, act='linear', alpha=None, gain=None, clamp=None, impl='cuda')"
OLDER_BIAS_ACT = BIAS_ACT.replace(", impl='cuda'", "")
WARP = "operator filter_interpolation(image: floats, flow: floats, filter: floats) -> output: floats"
CHANGES = [
    ("c++ fatops::DType::bf16 = 1", "c++ fatops::DType::bf16 = 7"),
    ("c++ fatops::View::rank: int32_t = -1 [field 3]", "c++ fatops::View::rank: int32_t = -1 [field 2]"),
    ("c fatops_view::rank: int32_t [field 3]", "c fatops_view::rank: int64_t [field 3]"),
    ("python fatops.sparse.prune(x, keep)", "python fatops.sparse.prune(x)"),
    ("command fatops bench --quick", "command fatops bench --fast"),
    (WARP, WARP.replace("flow: floats", "flow: floats?")),
]


@pytest.fixture
def api(root, site, wheel_environment):
    def run(*options):
        command = [sys.executable, root / "tools" / "api", "--include", site / "fatops" / "include", *options]
        done = subprocess.run(command, env=wheel_environment, stdout=subprocess.PIPE, text=True, check=False)
        return done.returncode, done.stdout

    return run


@pytest.fixture
def record(root):
    return (root / "tests" / "release" / "api.txt").read_text()


def test_the_api_is_as_recorded(api):
    status, printed = api("--check")
    assert status == 0, printed


def test_only_what_the_docs_show_is_recorded(record):
    assert hasattr(fatops.nn.MSDeformAttn, "extra_repr")
    assert "python fatops.nn.MSDeformAttn.forward(" in record
    assert "extra_repr" not in record


def test_removals_and_changes_are_not_recorded_unasked(api, record, tmp_path):
    for now, before in CHANGES:
        assert now in record
        record = record.replace(now, before)
    (tmp_path / "api.txt").write_text(record)
    status, printed = api("--record", tmp_path / "api.txt")
    assert status == 1
    assert printed.partition("\nNew:")[0].split("\n  ")[1:] == sorted(before for _, before in CHANGES)
    assert (tmp_path / "api.txt").read_text() == record


def test_an_addition_fails_the_check_until_it_is_recorded(api, record, tmp_path):
    (tmp_path / "api.txt").write_text(record.replace(BIAS_ACT, OLDER_BIAS_ACT).replace(f"{CHANGES[0][0]}\n", ""))
    status, printed = api("--check", "--record", tmp_path / "api.txt")
    assert (status, printed) == (1, f"Not yet recorded (run ./dev api):\n  {CHANGES[0][0]}\n  {BIAS_ACT}\n")
    assert api("--record", tmp_path / "api.txt")[0] == 0
    assert (tmp_path / "api.txt").read_text() == record
