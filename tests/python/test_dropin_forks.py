"""Forks and users' own modules keep their Python. What they compile is answered where that is known to be the same."""

import importlib
import json
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fatops import dropin
from fatops.dropin import _names, _originals

MINE = "WHO = 'mine'"
KERNEL = '#include "kernel.cuh"\nPYBIND11_MODULE(NAME, m) { m.def("fused_bias_act", &run); }  // As published.\n'
ACTIVATION = """
from torch.utils.cpp_extension import load
import dnnlib
fused = load("fused", sources=[__file__.replace("fused_act.py", "fused_bias_act.cpp")])
def fused_leaky_relu(): return "theirs"
def inner_name(): return "theirs"
"""
PUBLISHED = {
    "op/__init__.py": "from .fused_act import fused_leaky_relu",
    "op/fused_act.py": ACTIVATION,
    "op/upfirdn2d.py": "def upfirdn2d_native(): return 'theirs'",
    "op/fused_bias_act.cpp": KERNEL,
    "op/kernel.cuh": "float slope = 0.2;",
}


@pytest.fixture
def compiler(monkeypatch, install):
    """Stands for PyTorch's build: it gives `result`, or raises it."""
    builder = pytest.importorskip("torch.utils.cpp_extension")
    state = SimpleNamespace(result="built", names=[])

    def build(name, sources, **options):
        state.names.append(name)
        if isinstance(state.result, Exception):
            raise state.result
        return state.result

    monkeypatch.setattr(builder, "load", build)
    state.load = lambda *arguments, **options: builder.load(*arguments, **options)
    return state


@pytest.fixture
def published(monkeypatch, install, compiler):
    """Lists PUBLISHED as rosinality's files, and writes it with the given edits."""
    stand_ins = {
        "rosinality_op": "__init__",
        "rosinality_op/fused_act": "fused_act",
        "rosinality_op/upfirdn2d": "upfirdn2d",
    }
    listed = {
        "python": {key: [_originals.python_fingerprint(PUBLISHED[f"op/{stem}.py"])] for key, stem in stand_ins.items()},
        "c++": {
            "fused_act_extension": [_originals.cpp_fingerprint(text) for text in (KERNEL, PUBLISHED["op/kernel.cuh"])]
        },
    }
    monkeypatch.setattr(_originals, "_listed", listed.get)

    def write(edits):
        install({**PUBLISHED, "dnnlib.py": "", "vendor/dnnlib.py": "", **edits})
        dropin.enable()

    return write


@pytest.mark.parametrize("name", sorted({e.name for e in _names.ENTRIES if e.how == _names.REPLACE}))
def test_a_users_own_module_is_never_replaced(install, name):
    file = name.replace(".", "/") + ".py"
    markers = ["op/fused_act.py", "op/upfirdn2d.py"] if name.startswith("op.") else []
    markers += ["dcn_v2.py"] if name == "_ext" else []
    install(
        {**dict.fromkeys([file, *markers], MINE), **{f"{up}/__init__.py": "" for up in list(Path(file).parents)[:-1]}}
    )
    dropin.enable()
    module = importlib.import_module(name)
    assert (module.WHO, hasattr(module, "__fatops__")) == ("mine", False)


@pytest.mark.parametrize("name", ["MinkowskiEngine", "MultiScaleDeformableAttention", "op"])
def test_a_users_own_package_is_never_replaced(install, name):
    install({f"{name}/{stem}.py": MINE for stem in ("__init__", "fused_act", "upfirdn2d")})
    dropin.enable()
    assert importlib.import_module(name).WHO == importlib.import_module(f"{name}.fused_act").WHO == "mine"


@pytest.mark.parametrize("name", [entry.name for entry in _names.ENTRIES if entry.placeholder and not entry.near])
@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("try:\n  from NAME import (\n  knn)\n  found = True\nexcept (OSError, ImportError):\n  found = False", False),
        ("def f():\n  try:\n    import NAME\n  except:\n    return False\nfound = f()", False),
        ("import contextlib\nfound = False\nwith contextlib.suppress(ImportError):\n  import NAME as found", False),
        ("import importlib.util\nfound = importlib.util.find_spec('NAME') is not None", False),
        ("try:\n  import absent\nexcept ImportError:\n  import NAME\nfound = NAME.__fatops__", True),
        ("try:\n  import NAME\nexcept ImportError:\n  raise SystemExit\nfound = NAME.__fatops__", True),
        ("try:\n  import NAME\nexcept KeyboardInterrupt:\n  pass\nfound = NAME.__fatops__", True),
    ],
)
def test_a_module_with_no_operators_does_not_hide_a_programs_fallback(install, name, source, found):
    if importlib.util.find_spec(name):
        pytest.skip(f"{name} is installed")
    install({"program.py": source.replace("NAME", name)})
    dropin.enable()
    assert importlib.import_module("program").found is found


def test_a_module_that_only_has_effects_is_run(install, capsys):
    install({"MinkowskiOps.py": "print('mine')"})
    dropin.enable()
    importlib.import_module("MinkowskiOps")
    assert capsys.readouterr().out == "mine\n"


@pytest.mark.parametrize(
    ("backend", "replaced"), [("MinkowskiEngineBackend._C", True), ("MinkowskiEngineBackend", False)]
)
def test_only_the_minkowski_engine_with_our_api_is_replaced(install, backend, replaced):
    install({"MinkowskiEngine/__init__.py": f"import {backend}"})
    dropin.enable()
    assert ("stand_ins" in importlib.util.find_spec("MinkowskiEngine").origin) == replaced
    assert (importlib.util.find_spec("MinkowskiEngineBackend") is not None) == replaced


@pytest.mark.parametrize(
    "edits",
    [
        {},
        {"op/fused_act.py": "# Copyright\r\n" + ACTIVATION.replace("\n", "  \r\n\r\n")},
        {"op/fused_act.py": ACTIVATION.replace("import dnnlib", "from vendor import dnnlib")},
        {"op/fused_bias_act.cpp": "/* A licence. */\n" + KERNEL.replace("{ ", "{\n\t")},
    ],
    ids=["same", "comments and line ends", "vendored", "reformatted kernel"],
)
def test_a_published_copy_is_replaced_and_keeps_its_inner_names(published, compiler, edits):
    published(edits)
    import op
    from op.upfirdn2d import upfirdn2d_native

    assert op.fused_leaky_relu(torch.tensor([[-2.0]]), None, 0.5, 3).item() == -3
    assert (op.fused_act.inner_name(), upfirdn2d_native(), compiler.names) == ("theirs", "theirs", [])


def test_an_edited_module_stays_and_its_build_is_answered(published, compiler):
    published({"op/fused_act.py": ACTIVATION.replace("fused_leaky_relu()", "fused_leaky_relu(device='cpu')")})
    import op

    assert (op.fused_leaky_relu(device="cuda"), compiler.names) == ("theirs", [])
    assert op.fused_act.fused.__fatops__
    assert "fused" not in sys.modules
    assert importlib.import_module("op.upfirdn2d").__fatops__


def test_an_edited_package_keeps_its_exports(published):
    published({"op/__init__.py": ""})
    from op import upfirdn2d

    assert callable(upfirdn2d.upfirdn2d)


@pytest.mark.parametrize("file", ["op/fused_bias_act.cpp", "op/kernel.cuh"])
def test_edited_kernels_are_built_and_their_python_stays(published, compiler, file):
    published({file: PUBLISHED[file] + "int more;"})
    import op

    assert (op.fused_leaky_relu(), op.fused_act.fused) == ("theirs", "built")


def test_edited_kernels_that_do_not_build_are_answered_with_a_warning(published, compiler):
    compiler.result = OSError("CUDA_HOME is not set")
    published({"op/kernel.cuh": "int edited;"})
    with pytest.warns(RuntimeWarning, match=r"'fused' did not build \(CUDA_HOME is not set\).*--skip fused"):
        assert importlib.import_module("op").fused_act.fused.__fatops__


def test_published_kernels_are_answered_under_any_name(published, compiler, tmp_path):
    published({"edited.cpp": KERNEL + "int more;"})
    sources = [tmp_path / "op/fused_bias_act.cpp"]
    assert callable(compiler.load("fused_v2", sources).fused_bias_act)
    assert compiler.load("fused_v2", [*sources, tmp_path / "edited.cpp"]) == "built"
    dropin.enable(skip=["fused"])
    assert compiler.load("fused_v2", sources) == "built"


def test_another_extension_of_the_same_name_keeps_its_own_error(install, compiler, tmp_path):
    install({"mine.cpp": 'm.def("fused_adam", &step);'})
    dropin.enable()
    assert compiler.load("fused", [tmp_path / "mine.cpp"]) == "built"
    compiler.result = RuntimeError("a typing error")
    with pytest.raises(RuntimeError, match="a typing error"):
        compiler.load("fused", str(tmp_path / "mine.cpp"))


def test_builds_follow_skip_alias_and_disable(install, compiler, tmp_path):
    install({"edited.cu": "int edited;"})
    dropin.enable(skip=["upfirdn2d"], aliases={"my_fused": "fused"})
    from torch.utils.cpp_extension import load

    assert callable(load("my_fused", [tmp_path / "edited.cu"]).fused_bias_act)
    assert load("upfirdn2d", []) == load("unrelated", []) == load("fused", [], is_python_module=False) == "built"
    assert dropin.replaced() == ["my_fused"]
    dropin.disable()
    assert load("fused", []) == compiler.load("fused", []) == "built"


@pytest.mark.parametrize("name", ["bias_act_plugin", "upfirdn2d_plugin", "filtered_lrelu_plugin"])
def test_nvidias_loader_can_import_what_it_built(compiler, name):
    dropin.enable()
    assert compiler.load(name=name, sources=[], verbose=False) is importlib.import_module(name)


def test_filtered_lrelu_stays_when_an_operator_that_it_calls_is_edited(install, monkeypatch):
    files = {f"torch_utils/ops/{leaf}.py": f"{leaf} = 1" for leaf in ("bias_act", "upfirdn2d", "filtered_lrelu")}
    listed = {f"stylegan_{Path(name).stem}": [_originals.python_fingerprint(text)] for name, text in files.items()}
    monkeypatch.setattr(_originals, "_listed", {"python": listed, "c++": {}}.get)
    install(files)
    dropin.enable()
    assert "stand_ins" in importlib.util.find_spec("torch_utils.ops.filtered_lrelu").origin
    install({"torch_utils/ops/bias_act.py": MINE})
    assert "stand_ins" not in importlib.util.find_spec("torch_utils.ops.filtered_lrelu").origin
    assert "stand_ins" in importlib.util.find_spec("torch_utils.ops.upfirdn2d").origin


def test_a_fork_of_basicsr_gets_its_extensions(install):
    imports = {"fused_act": "fused_act_ext", "upfirdn2d": "upfirdn2d_ext"}
    install({f"basicsr/ops/{stem}/{stem}.py": f"from . import {name} as ext" for stem, name in imports.items()})
    dropin.enable()
    assert callable(importlib.import_module("basicsr.ops.fused_act.fused_act").ext.fused_bias_act)
    assert callable(importlib.import_module("basicsr.ops.upfirdn2d.upfirdn2d").ext.upfirdn2d)


def test_a_fork_of_mmcv_with_more_options_stays(install):
    source = "def fused_bias_leakyrelu(input, bias, negative_slope, scale, axis): return 'theirs'"
    install({"mmcv/ops/fused_bias_leakyrelu.py": source})
    dropin.enable()
    assert importlib.import_module("mmcv.ops.fused_bias_leakyrelu").fused_bias_leakyrelu(*range(5)) == "theirs"


@pytest.mark.parametrize(("count", "replaced"), [(5, True), (6, True), (8, False)])
def test_a_working_build_keeps_its_other_functions_and_its_own_interface(install, monkeypatch, count, replaced):
    def theirs():
        return "theirs"

    theirs.__doc__ = f"ms_deform_attn_forward({', '.join(f'arg{i}: at::Tensor' for i in range(count))}) -> at::Tensor"
    name, exports = "MultiScaleDeformableAttention", {"ms_deform_attn_forward": theirs, "extra": theirs}
    loader = ExtensionFileLoader(name, "built.so")
    loader.create_module, loader.exec_module = lambda spec: None, lambda module: vars(module).update(exports)
    spec = ModuleSpec(name, loader, origin="built.so")
    spec.has_location = True
    finder = SimpleNamespace(find_spec=lambda wanted, *rest: spec if wanted == name else None)
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    dropin.enable()
    module = importlib.import_module(name)
    del sys.modules[name]
    assert (module.ms_deform_attn_forward is not theirs, module.extra) == (replaced, theirs)
    assert dropin.replaced() == [name] * replaced


def test_every_listed_original_belongs_to_an_entry():
    listed = json.loads(Path(_originals.__file__).with_name("originals.json").read_text())
    assert set(listed["python"]) <= {entry.stand_in for entry in _names.ENTRIES}
    assert set(listed["c++"]) == {entry.stand_in for entry in _names.BUILDS}


def test_fingerprints_do_not_drift_from_those_that_are_listed():
    assert _originals.python_fingerprint("# A\r\nif a:\r\n    b()  \r\n") == "189aea7bfd1b2c43"
    assert _originals.cpp_fingerprint("int a; // A\n/* B */ int b;") == "258f6012aa2a8f4f"


@pytest.mark.parametrize(("version", "served"), [("1.4.0", True), ("2.0.0b", False), ("2.1.0", False)])
def test_torchsparse_2_is_never_replaced(install, version, served):
    imports = "from .operators import *\nfrom .tensor import *\nfrom .version import __version__\n"
    files = {"__init__": imports, "operators": "", "tensor": "", "version": f"__version__ = '{version}'\n"}
    install({f"torchsparse/{stem}.py": text for stem, text in files.items()})
    dropin.enable()
    module = importlib.import_module("torchsparse")
    assert (module.__version__, hasattr(module, "__fatops__")) == (version, served)
