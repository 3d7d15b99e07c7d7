"""Every Python example in the README and the docs runs as it stands, in a namespace of its own."""

import re
from pathlib import Path

import pytest

import fatops

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

if not (ROOT / "docs").is_dir():
    pytest.skip("the docs are not packed with the tests", allow_module_level=True)


def examples():
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for match in EXAMPLE.finditer(text):
            lines_before = text.count("\n", 0, match.start(1))
            # The padding makes a traceback point at the page's own line.
            yield pytest.param(page, "\n" * lines_before + match[1], id=f"{page.relative_to(ROOT)}:{lines_before}")


@pytest.mark.parametrize(("page", "source"), list(examples()))
def test_example_runs(page, source, tmp_path, monkeypatch):
    for optional in re.findall(r"^(?:import|from) (torch|cupy|skimage|onnx|onnxruntime)\b", source, re.MULTILINE):
        pytest.importorskip(optional)
    if "torch.func" in source:
        pytest.importorskip("torch.func")
    monkeypatch.chdir(tmp_path)
    exec(compile(source, str(page), "exec"), {"__name__": "__main__"})


def test_every_operator_has_a_page_with_an_example():
    for operator in fatops.OPERATORS:
        assert EXAMPLE.search((ROOT / "docs" / "operators" / f"{operator}.md").read_text(encoding="utf-8"))
