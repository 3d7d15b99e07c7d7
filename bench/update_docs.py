"""Writes docs/performance.md and its plots from bench/results/*.json: python bench/update_docs.py"""

from __future__ import annotations

from pathlib import Path

from fatops._files import write_whole
from fatops.bench import pages, results

ROOT = Path(__file__).resolve().parent.parent
PLOTS = "performance"

_INTRODUCTION = (
    "These figures come from `fatops bench --json bench/results/NAME.json`, which you can run on your own machine; "
    "[bench/README.md](../bench/README.md) has its options. `python bench/update_docs.py` writes this page from those "
    "files, so do not edit it. The [method](#method) is at the end."
)


def page_blocks(folder: Path) -> list[pages.Block]:
    """The page for the result files in `folder`, with the GPUs first."""
    runs = {path.stem: results.read(path) for path in sorted(folder.glob("*.json"))}
    blocks: list[pages.Block] = [pages.Heading(1, "Performance"), _INTRODUCTION]
    for name in sorted(runs, key=lambda name: runs[name].context["device"] != "cuda"):
        blocks += pages.blocks_of(runs[name], f"{PLOTS}/{name}-")
    return blocks + pages.METHOD


def update(result_folder: Path, docs: Path) -> None:
    blocks = page_blocks(result_folder)
    files = {**pages.plot_files(blocks, docs), docs / "performance.md": pages.as_markdown(blocks).encode()}
    (docs / PLOTS).mkdir(parents=True, exist_ok=True)
    write_whole(files)
    for stale in set((docs / PLOTS).glob("*.svg")) - set(files):
        stale.unlink()


if __name__ == "__main__":
    update(ROOT / "bench" / "results", ROOT / "docs")
