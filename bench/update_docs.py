"""Writes the performance pages and the README's tables from bench/results/*.json: python bench/update_docs.py"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Dict, Sequence

from fatops._files import write_whole
from fatops.bench import method, pages, results, tables
from fatops.bench.pages import Block, Heading, Table
from fatops.bench.results import ORIGINAL, OURS, PATCHED, RECORDED, Line, Run

ROOT = Path(__file__).resolve().parent.parent
DETAILS = "performance"

Runs = Dict[str, Run]

# What the README shows: its name for a row, the case and the pass.
MODELS = [
    ("Deformable DETR, batch 2, fp32, inference", "deformable_detr/batch_2/fp32", "inference"),
    ("Deformable DETR, batch 2, fp32, training", "deformable_detr/batch_2/fp32", "training"),
    ("StyleGAN2 at 1024², batch 8", "stylegan2/batch_8/fp16", "inference"),
    ("StyleGAN3-T at 1024², batch 8", "stylegan3_t/batch_8/fp16", "inference"),
    ("StyleGAN3-R at 1024², batch 8", "stylegan3_r/batch_8/fp16", "inference"),
    ("CenterPoint's backbone, one LiDAR sweep, fp16", "centerpoint_backbone/lidar_sweep/fp16", "inference"),
    ("SpUNet, one room, fp16, inference", "spunet/indoor_room_scan/fp16", "inference"),
    ("SpUNet, eight rooms, fp16, training", "spunet/indoor_room_scan_x8/fp16", "training"),
]
OPERATORS = [
    ("Deformable attention, encoder, fp32", "deform_attn/encoder_local/fp32"),
    ("DCNv4, 64 channels at 56², fp16", "dcn/v4_t_56/fp16"),
    ("Deformable convolution, BEVFormer's stage 3, TF32", "deform_conv/bevformer_stage3/tf32"),
    ("`bias_act`, 32 channels at 1024², fp16", "bias_act/32x1024/fp16"),
    ("`upfirdn2d`, blur of 32 channels at 1024², fp16", "upfirdn2d/g_blur_32x1024/fp16"),
    ("`filtered_lrelu`, StyleGAN3-R's layer 7, fp16", "filtered_lrelu/r_layer07/fp16"),
    ("Sparse convolution, eight rooms, 128 channels, fp16", "sparse_conv/indoor_room_scan_x8/c128/fp16"),
    ("DAIN's warp of 196 channels at 720p, fp32", "filter_interpolation/720p_context/fp32"),
]

_INTRODUCTION = (
    "This page compares fatops with the extensions that it replaces. `fatops bench` measured every figure, and "
    "[you can run it on your own machine](../bench/README.md)."
)
_PEERS = "[The benchmark's page](../bench/README.md#the-published-results) says which originals and peers were run."
_GENERATED = "<!-- bench/update_docs.py writes this page from bench/results/. Do not edit it. -->"
_README_PART = re.compile(r"(?<=<!-- bench/update_docs.py writes from here -->\n).*(?=<!-- to here -->)", re.DOTALL)


def read_runs(folder: Path) -> Runs:
    """By name, with the GPUs first, and the newest of them first."""
    runs = [(path.stem, results.read(path)) for path in sorted(folder.glob("*.json"))]
    runs.sort(key=lambda item: (item[1].context["device"] == "cuda", item[1].context["date"]), reverse=True)
    return dict(runs)


def documents(root: Path) -> dict[Path, Sequence[Block]]:
    """The summary, and a page of details for each result file."""
    runs = read_runs(root / "bench" / "results")
    summary: list[Block] = [Heading(1, "Performance"), _GENERATED, _INTRODUCTION]
    summary += [Heading(2, "Method"), *method.SUMMARY, _PEERS]
    for title, networks in (("Whole models", True), ("Operators", False)):
        summary.append(Heading(2, title))
        chosen = {name: run for name, run in runs.items() if run.has_networks == networks}
        for name, run in chosen.items():
            link = f"[The details]({DETAILS}/{name}.md) have every case of this run."
            summary += [Heading(3, run.context["device_name"]), *pages.summary_of(run), link]
        if not chosen:
            summary.append("No such run has been published.")
    details = {
        root / "docs" / DETAILS / f"{name}.md": [
            Heading(1, f"{'Whole models' if run.has_networks else 'Operators'} on {run.context['device_name']}"),
            _GENERATED,
            "[Performance](../performance.md) has the summary and the method.",
            *pages.details_of(run, f"{name}-"),
        ]
        for name, run in runs.items()
    }
    return {root / "docs" / "performance.md": summary, **details}


def readme(root: Path) -> str:
    runs = [run for run in read_runs(root / "bench" / "results").values() if run.context["device"] == "cuda"]
    blocks: list[Block] = []
    for networks, tabulate in ((True, _models), (False, _operators)):
        for run in [run for run in runs if run.has_networks == networks][:1]:
            lines = {(line.case, line.pass_name): line for line in results.lines_of(run.rows)}
            blocks += tabulate(lines, run.context["device_name"])
    return _README_PART.sub(lambda _: f"\n{pages.as_markdown(blocks)}\n", (root / "README.md").read_text("utf-8"))


def _models(lines: dict[tuple[str, str], Line], device: str) -> list[Block]:
    rows = []
    for title, case, pass_name in MODELS:
        line = lines.get((f"{results.NETWORK}/{case}", pass_name))
        if line:
            ours = [tables.time_and_speedup(line, name) for name in (OURS, line.fastest([PATCHED, RECORDED]))]
            rows.append([title, tables.milliseconds(line.time(ORIGINAL)), tables.best_peer([line]), *ours])
    return [
        f"Whole models on an {device}, in milliseconds of wall time, with the speed-up over the faster of the original "
        "extension and the best peer. Training is one forward and backward pass. The last column takes one more call: "
        "`fatops.dropin.patch` for StyleGAN, and `fatops.sparse.record` for a sparse network.",
        Table(("model", "original", "best peer", "fatops", "patched or recorded"), rows),
    ]


def _operators(lines: dict[tuple[str, str], Line], device: str) -> list[Block]:
    rows = []
    for title, case in OPERATORS:
        passes = [lines[case, name] for name in ("forward", "backward") if (case, name) in lines]
        if passes:
            original, ours = (tables.paired([tables.number(x.time(name)) for x in passes]) for name in (ORIGINAL, OURS))
            speedup = tables.paired([tables.number(line.speedup(line.rival()), tables.TIMES) for line in passes])
            rows.append([title, original, tables.best_peer(passes), ours, speedup])
    return [
        f"Single operators on an {device}, in microseconds of GPU time without launch overhead, forward / backward.",
        Table(("operator", "original", "best peer", "fatops", "speed-up"), rows),
    ]


def update(root: Path) -> None:
    files = {root / "README.md": readme(root).encode()}
    for path, blocks in documents(root).items():
        files.update({path: pages.as_markdown(blocks).encode(), **pages.plot_files(blocks, path.parent)})
    (root / "docs" / DETAILS).mkdir(parents=True, exist_ok=True)
    write_whole(files)
    for stale in set((root / "docs" / DETAILS).iterdir()) - set(files):
        stale.unlink()


if __name__ == "__main__":
    update(ROOT)
