"""`fatops demo`, as a user runs it."""

import sys
import types
from unittest import mock

import numpy as np
import pytest

import fatops
from fatops.cli import main
from fatops.demo import devices

pytest.importorskip("matplotlib")
Image = pytest.importorskip("PIL.Image")

ROWS = ["ms_deformable_im2col" if name == "deform_attn" else name for name in fatops.OPERATORS]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_demo(tmp_path):
    """The command line for a small noisy photograph and a sphere."""
    random = np.random.RandomState(0)
    Image.fromarray(random.randint(0, 256, (45, 67, 3), np.uint8)).save(tmp_path / "photo.png")
    directions = random.randn(2000, 3)
    np.save(tmp_path / "points.npy", directions / np.linalg.norm(directions, axis=1, keepdims=True))
    return ["demo", "--image", "photo.png", "--points", "points.npy", "--device", "cpu"]


def table(text):
    rows = [line.split() for line in text.splitlines()]
    return {words[0]: words[1:] for words in rows if words and words[0] in ROWS}


def test_the_motorcycle_gives_correct_rows_and_one_picture(tmp_path, capsys):
    pytest.importorskip("skimage")
    assert main(["demo"]) == 0
    text = capsys.readouterr().out
    assert list(table(text)) == ROWS
    for family, row in zip(fatops.OPERATORS, table(text).values()):
        report = fatops.selected_image(family, devices.choose(None).name)
        assert row[:3] == [report.device, report.image, report.kind]
        assert row[-1] == "ok"
    for fact in (report.device_name, *report.present):
        assert fact in text
    assert [path.name for path in tmp_path.iterdir()] == ["fatops-demo.png"]
    with Image.open("fatops-demo.png") as picture:
        assert picture.format == "PNG"
        assert np.asarray(picture.convert("L")).std() > 50


def with_one_nan(result):
    result.flat[5] = np.nan
    return result


@pytest.mark.parametrize(
    ("function", "row", "damage"),
    [
        ("ms_deform_attn", "ms_deformable_im2col", lambda result: result * 1.001),
        ("bias_act", "bias_act", lambda result: result[:, :, 1:]),
        ("upsample2d", "upfirdn2d", with_one_nan),
        ("sparse_conv", "sparse_conv", with_one_nan),
    ],
)
def test_a_wrong_operator_fails_the_demo_and_is_still_drawn(
    small_demo, tmp_path, monkeypatch, capsys, function, row, damage
):
    correct = getattr(fatops, function)
    monkeypatch.setattr(fatops, function, lambda *arguments, **options: damage(correct(*arguments, **options)))
    assert main([*small_demo, "--output", "wrong.png"]) == 1
    verdicts = {name: words[-1] for name, words in table(capsys.readouterr().out).items()}
    assert verdicts == {name: "WRONG" if name == row else "ok" for name in ROWS}
    assert (tmp_path / "wrong.png").exists()


LINE = np.linspace(0, 1, 500)[:, None] * [1, 2, 0]


@pytest.mark.parametrize(
    ("points", "used"),
    [(np.ones((1, 3)), "1 in"), (np.vstack([LINE + 5e6, [1e30, 0, 0]]), "500 of 501 in")],
    ids=["one point", "a flat survey with a stray"],
)
def test_awkward_clouds_work_without_scikit_image(small_demo, monkeypatch, capsys, points, used):
    monkeypatch.setitem(sys.modules, "skimage", None)
    np.save("points.npy", points)
    assert main(small_demo) == 0
    assert f"points.npy, {used}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--image", "absent.png"], "absent.png: No such file"),
        (["--image", "tiny.png"], "at least 32 pixels"),
        (["--points", "photo.png"], "photo.png: it is not a .npy, .npz, .ply or text file"),
        (["--columns", "2"], "columns must be a whole number from 3 up, got 2"),
        (["--device", "tpu"], "--device must be"),
        (["--device", "cuda:99"], "cuda:99 needs PyTorch or CuPy"),
        (["--output", "absent/demo.png"], "a folder that exists"),
    ],
)
def test_mistakes_are_named(small_demo, capsys, options, cause):
    Image.new("RGB", (8, 8)).save("tiny.png")
    assert main(small_demo + options) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("module", "package"), [("skimage", "scikit-image"), ("matplotlib", "matplotlib")])
def test_a_missing_package_gives_the_pip_command(monkeypatch, capsys, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["demo"]) == 2
    assert package in capsys.readouterr().err.partition("pip install")[2]


@pytest.fixture
def _gpu_that_torch_misses(monkeypatch):
    torch = types.SimpleNamespace(cuda=types.SimpleNamespace(is_available=lambda: False))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(fatops, "cuda_device_count", lambda: 1)


@pytest.mark.usefixtures("_gpu_that_torch_misses")
def test_staying_on_the_cpu_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    device = devices.choose(None)
    assert device.name == "cpu"
    assert "PyTorch cannot use it (it sees no GPU) and CuPy is not installed" in device.explanation


@pytest.mark.usefixtures("_gpu_that_torch_misses")
def test_cupy_is_the_second_choice(monkeypatch):
    cupy = mock.MagicMock(__version__="13.0")
    cupy.cuda.runtime.getDeviceCount.return_value = 1
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert devices.choose(None).explanation == "Using CuPy 13.0 arrays on cuda:0."


def test_the_experiments_run_on_tensors(small_demo, monkeypatch, capsys):
    """The GPU path but for the GPU: nothing in an experiment may assume NumPy arrays."""
    torch = pytest.importorskip("torch")
    device = devices.choose("cpu")._replace(upload=torch.tensor, download=torch.Tensor.numpy)
    monkeypatch.setattr(devices, "choose", lambda request: device)
    assert main(small_demo) == 0
    assert list(table(capsys.readouterr().out)) == ROWS
