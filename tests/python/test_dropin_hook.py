"""The import hook, against small packages that stand for the real ones."""

import importlib.util
import inspect
import os
import pkgutil
import warnings

import pytest
import torch

from fatops import dropin
from fatops.dropin import _hook, _names

BROKEN_BUILD = "raise ImportError('undefined symbol: _ZN2at4_ops')"
VERSIONS = "def get_compiler_version(): return 'GCC 9'\nget_compiling_cuda_version = get_compiler_version"
MMCV_LAYER = (
    "class MultiScaleDeformableAttnFunction: pass\ndef multi_scale_deformable_attn_pytorch(): return 'theirs'\n"
)


@pytest.mark.parametrize("name", ["MultiScaleDeformableAttention", "groundingdino._C", "detrex._C", "mmcv._ext"])
@pytest.mark.parametrize("build", ["absent", "import error", "not a library"])
def test_serves_each_extension_whatever_became_of_its_build(install, name, build):
    install({f"{package}/__init__.py": "" for package in ("groundingdino", "detrex", "mmcv")})
    stem = name.replace(".", "/")
    install({"absent": {}, "import error": {stem + ".py": BROKEN_BUILD}, "not a library": {stem + ".so": "?"}}[build])
    with pytest.raises(ImportError):
        importlib.import_module(name)
    dropin.enable()
    module = importlib.import_module(name)
    assert module.__fatops__ is True
    assert name in dropin.served()
    assert dropin.replaced() == [name]
    value = torch.tensor([1.0, 2, 4, 8]).view(1, 4, 1, 1)
    locations, weights = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
    assert module.ms_deform_attn_forward(value, [(1, 4)], [0], locations, weights, 64).item() == 3


def test_does_not_pretend_that_a_project_is_installed(install):
    dropin.enable()
    with pytest.raises(ModuleNotFoundError, match="'groundingdino'"):
        importlib.import_module("groundingdino._C")
    install({"mmcv/__init__.py": "", "mmcv/ops/__init__.py": ""})
    with pytest.raises(ModuleNotFoundError, match="multi_scale_deform_attn"):
        importlib.import_module("mmcv.ops.multi_scale_deform_attn")


def test_keeps_the_other_operators_of_a_working_extension(install):
    install(
        {
            "mmcv/__init__.py": "",
            "mmcv/_ext.py": "def carafe_forward(): return 'theirs'\nms_deform_attn_forward = carafe_forward",
        }
    )
    dropin.enable()
    from mmcv import _ext

    assert _ext.carafe_forward() == "theirs"
    assert _ext.ms_deform_attn_forward.__module__.startswith("fatops")
    assert not hasattr(_ext, "roi_pool_forward")


@pytest.mark.parametrize(
    ("files", "reason"),
    [({}, "not installed. Install mmcv"), ({"mmcv/_ext.py": BROKEN_BUILD}, "undefined.*Rebuild mmcv")],
)
def test_missing_operators_exist_and_give_a_reason_and_a_remedy(install, files, reason):
    install({"mmcv/__init__.py": "", **files})
    dropin.enable()
    from mmcv import _ext

    with pytest.raises(
        NotImplementedError, match=rf"mmcv\._ext\.roi_pool_forward, and the original .*{reason}.*--skip mmcv"
    ):
        _ext.roi_pool_forward(1, spatial_scale=0.5)
    assert not hasattr(_ext, "__wrapped__")


def test_amends_only_the_function_of_mmcvs_layer(install):
    from fatops.nn import MSDeformAttnFunction

    install({"mmcv/__init__.py": "", "mmcv/ops/__init__.py": "", "mmcv/ops/multi_scale_deform_attn.py": MMCV_LAYER})
    dropin.enable()
    from mmcv.ops import multi_scale_deform_attn as layer

    assert layer.MultiScaleDeformableAttnFunction is MSDeformAttnFunction
    assert layer.multi_scale_deformable_attn_pytorch() == "theirs"
    assert inspect.getsource(layer) == MMCV_LAYER
    assert pkgutil.get_data(layer.__name__, "__init__.py") == b""
    dropin.disable()
    assert layer.MultiScaleDeformableAttnFunction.__module__ == layer.__name__


def test_disable_brings_back_the_original_and_the_environment(install, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "first::second")
    install({"detrex/__init__.py": "", "detrex/_C.py": "ms_deform_attn_forward = 'theirs'"})
    dropin.enable()
    dropin.enable()
    assert dropin.is_enabled()
    assert os.environ["PYTHONPATH"].split(":")[1:] == ["first", "", "second"]
    from detrex import _C as ours

    dropin.disable()
    from detrex import _C as theirs

    assert callable(ours.ms_deform_attn_forward)
    assert theirs.ms_deform_attn_forward == "theirs"
    assert (dropin.is_enabled(), dropin.replaced(), os.environ["PYTHONPATH"]) == (False, [], "first::second")


def test_warns_when_enabled_too_late(install):
    install({"MultiScaleDeformableAttention.py": ""})
    importlib.import_module("MultiScaleDeformableAttention")
    with pytest.warns(RuntimeWarning, match="after the import of MultiScaleDeformableAttention"):
        dropin.enable()


def test_logs_what_it_serves(install, monkeypatch, capsys):
    monkeypatch.setenv("FATOPS_LOG", "1")
    dropin.enable()
    importlib.import_module("MultiScaleDeformableAttention")
    assert "replacing MultiScaleDeformableAttention" in capsys.readouterr().err


@pytest.mark.parametrize(("marker", "served"), [("part.py", True), ("unrelated.py", False)])
def test_vendored_package_is_claimed_only_by_its_marker_files(install, tmp_path, monkeypatch, marker, served):
    install({"ours/package/__init__.py": "from .part import flag", "ours/package/part.py": "def flag(): return on"})
    install({"vendor/__init__.py": "", "vendor/generic_op/__init__.py": "", f"vendor/generic_op/{marker}": ""})
    entry = _names.Entry(
        "generic_op", str(tmp_path / "ours/package"), "a test", vendored=True, marker_files=("part.py",)
    )
    monkeypatch.setattr(_hook, "ENTRIES", [entry])
    monkeypatch.setattr(_hook, "STAND_INS", str(tmp_path / "ours"))
    dropin.enable()
    from vendor import generic_op

    assert hasattr(generic_op, "__fatops__") == served
    assert not entry.matches("vendor.not_generic_op")
    if served:
        generic_op.part.on = "set by the user"
        assert generic_op.flag() == "set by the user"
        assert generic_op.part.__fatops__


@pytest.mark.parametrize("package", ["grounding_dino/groundingdino", "third_party/nested/detrex"])
def test_serves_the_extension_of_a_package_below_another(install, package):
    install({f"{package}/__init__.py": ""})
    dropin.enable()
    assert importlib.import_module(package.replace("/", ".") + "._C").__fatops__


@pytest.mark.parametrize(("files", "expected"), [({}, "n/a"), ({"mmcv/_ext.py": VERSIONS}, "GCC 9")])
def test_mmcvs_version_strings_are_what_they_are_without_fatops(install, files, expected):
    install({"mmcv/__init__.py": "", **files})
    dropin.enable()
    from mmcv import _ext

    assert (_ext.get_compiler_version(), _ext.get_compiling_cuda_version()) == (expected, expected)


def layer_that_catches(failure, handler):
    text = f"try:\n    {failure}\nexcept Exception:\n    {handler}"
    return {"groundingdino/__init__.py": "", "mmcv/ops/__init__.py": "import mmcv._ext", "groundingdino/layer.py": text}


@pytest.mark.parametrize(
    "statement",
    [
        "from groundingdino import _C",
        "from . import _C",
        "import MultiScaleDeformableAttention as _C",
        "from mmcv.ops import mmcv as _C",
    ],
)
def test_enable_repeats_an_import_whose_failure_was_only_reported(install, statement):
    install(layer_that_catches(statement, "print('no extension')"))
    from groundingdino import layer

    assert not hasattr(layer, "_C")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dropin.enable()
    assert getattr(layer._C, "_ext", layer._C).__fatops__


@pytest.mark.parametrize(
    "statement",
    [
        "from groundingdino import _C",
        "import importlib; _C = importlib.import_module('correlation_cuda')",
        "_C = cpp_extension.load('fused', sources=[])",
    ],
)
def test_enable_says_what_to_do_after_a_failure_that_left_a_fallback(install, statement):
    install(layer_that_catches(statement, "_C = None"))
    from groundingdino import layer

    with pytest.warns(RuntimeWarning, match=r"after the import of groundingdino\.layer, .* Restart Python"):
        dropin.enable()
    assert layer._C is None


@pytest.mark.parametrize("statement", ["import an_absent_package.op", "from . import op", "import detrex._C"])
def test_enable_is_silent_about_failures_that_it_has_no_part_in(install, statement):
    install(layer_that_catches(statement, "_C = None"))
    importlib.import_module("groundingdino.layer")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dropin.enable()


@pytest.mark.parametrize("skip", ["groundingdino", "groundingdino._C", "vendor.groundingdino"])
def test_a_name_can_be_left_out(install, skip):
    install({"vendor/groundingdino/__init__.py": ""})
    dropin.enable(skip=[skip])
    assert importlib.util.find_spec("vendor.groundingdino._C") is None
    assert importlib.util.find_spec("MultiScaleDeformableAttention") is not None
    dropin.disable()
    dropin.enable()
    assert importlib.util.find_spec("vendor.groundingdino._C") is not None


def test_leaving_minkowski_engine_out_leaves_its_other_names_out(install):
    dropin.enable(skip=["MinkowskiEngine"])
    assert not any(map(importlib.util.find_spec, ["MinkowskiEngine", "MinkowskiEngineBackend", "MinkowskiOps"]))


def test_an_alias_is_served_whatever_the_original_is(install):
    install({f"{folder}/{stem}.py": "mine = 1" for folder in ("op", "ops2") for stem in ("fused_act", "upfirdn2d")})
    dropin.enable(aliases={"my_attention": "MultiScaleDeformableAttention", "op": "op", "ops2": "op"})
    assert callable(importlib.import_module("my_attention").ms_deform_attn_forward)
    for name in ("op", "ops2"):
        assert importlib.import_module(name).fused_leaky_relu(torch.tensor([[-2.0]]), None, 0.5, 3).item() == -3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": ["mmvc"]}, ValueError, "skip must hold names of drop-ins.* got 'mmvc'"),
        ({"skip": 3}, TypeError, "skip must be a list of names, got 3"),
        ({"aliases": {"mine": "nothing"}}, ValueError, "an alias must be .* got 'mine=nothing'"),
        ({"aliases": {"two words": "op"}}, ValueError, "an alias must be .* got 'two words=op'"),
        ({"aliases": ["mine=op"]}, TypeError, "aliases must be a dictionary"),
    ],
)
def test_enable_refuses_bad_names_and_changes_nothing(install, options, error, message):
    before = dict(os.environ)
    with pytest.raises(error, match=message):
        dropin.enable(**options)
    assert (dropin.is_enabled(), dict(os.environ)) == (False, before)
