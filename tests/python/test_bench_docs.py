"""The performance pages and the README's tables say what bench/results/ holds."""

import runpy
from pathlib import Path

from fatops.bench import pages, plots, results
from fatops.bench.cases import Cloud, cases_of, networks_of

ROOT = Path(__file__).resolve().parents[2]
FIX = "run python bench/update_docs.py"
SCRIPT = runpy.run_path(str(ROOT / "bench" / "update_docs.py"))


def test_the_pages_are_up_to_date():
    assert (ROOT / "README.md").read_text("utf-8") == SCRIPT["readme"](ROOT), FIX
    for path, blocks in SCRIPT["documents"](ROOT).items():
        assert path.read_text("utf-8") == pages.as_markdown(blocks), FIX


def test_the_plots_are_up_to_date():
    wanted = {
        path.parent / block.path: block
        for path, blocks in SCRIPT["documents"](ROOT).items()
        for block in blocks
        if isinstance(block, pages.Plot)
    }
    assert set((ROOT / "docs").glob("performance/*.svg")) == set(wanted), FIX
    for path, plot in wanted.items():
        assert plots.fingerprint(plot.title, plot.lines) in path.read_text("utf-8"), FIX


def test_committed_results_are_of_real_sizes_with_no_failure():
    runs = SCRIPT["read_runs"](ROOT / "bench" / "results")
    assert not [name for name, run in runs.items() if run.context["quick"] or results.our_failures(run.rows)]


def test_the_readme_names_only_cases_that_exist():
    clouds = [Cloud(name, None) for name in ("indoor_room_scan", "indoor_room_scan_x8", "lidar_sweep")]
    passes = {(case.name, name) for case in networks_of("gpu", clouds) for name in case.passes}
    assert {(f"{results.NETWORK}/{case}", name) for _, case, name in SCRIPT["MODELS"]} <= passes
    assert {case for _, case in SCRIPT["OPERATORS"]} <= {case.name for case in cases_of("gpu", clouds)}


def test_a_speedup_is_over_the_fastest_rival_that_gave_the_right_answer():
    def row(name, time):
        return {**results.new_row("bias_act/32x1024/fp16", "forward", name), "real_time": time}

    rows = [row("fatops", 100), row("original", 500), row("pytorch", 900), row("torch_compile", 90)]
    (line,) = results.lines_of([*rows, results.failed(row("mmcv", 1), "wrong")])
    table = SCRIPT["_operators"]({(line.case, "forward"): line}, "H100")[1]
    assert table.rows[0][1:] == ["500", "90.0 (torch.compile)", "100", "0.90\N{MULTIPLICATION SIGN}"]
