"""`fatops demo`."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

import fatops
from fatops.cli import CommandError
from fatops.cli._options import add_columns, check_output
from fatops.demo import devices, experiments, inputs
from fatops.demo.experiment import TOLERANCE, Outcome, perform

_ROW = "{:<22}{:<8}{:<13}{:<6}{:>10}{:>15}  {}"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", metavar="FILE", help="a photograph to use instead of the motorcycle")
    parser.add_argument("--points", metavar="FILE", help="a .npy, .npz, .ply, .bin or text cloud, drawn with z up")
    add_columns(parser)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if PyTorch or CuPy sees one)")
    parser.add_argument(
        "--output", metavar="FILE", type=Path, default="fatops-demo.png", help="the PNG to write (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    _expect_packages(motorcycle=arguments.image is None or arguments.points is None)
    check_output("--output", arguments.output, [("--image", arguments.image), ("--points", arguments.points)])
    try:
        device = devices.choose(arguments.device)
        photo = inputs.load_photo(arguments.image)
        cloud = inputs.load_cloud(arguments.points, arguments.columns)
        report = fatops.selected_image(device=device.name)
    except ValueError as error:
        raise CommandError(str(error)) from None

    print(f"{report.device_name}: {report.image} ({report.reason}); kernel images present: {' '.join(report.present)}")
    print(device.explanation)
    print(f"Photograph: {photo.description}. Points: {cloud.description}.\n")
    print(_ROW.format("operator", "device", "image", "kind", "warm time", "largest error", "result"), flush=True)
    outcomes = []
    try:
        for experiment in experiments.prepare_each(photo, cloud, device):
            outcomes.append(perform(experiment, device))
            print(_row(outcomes[-1]), flush=True)
    except fatops.NoImageError as error:
        raise CommandError(str(error)) from None
    print(f"\nErrors are against float64 NumPy, relative to its largest value; {TOLERANCE:.0e} is allowed.")
    print("A time covers all the calls behind a row of the picture, and for sparse_conv the building of its maps.")

    from fatops.demo import picture  # Needs matplotlib.

    try:
        picture.save(outcomes, photo.credit or cloud.credit, arguments.output)
    except OSError as error:
        raise CommandError(f"cannot write {arguments.output}: {error.strerror or error}") from None
    print(f"Wrote {arguments.output}")
    return 0 if all(outcome.correct for outcome in outcomes) else 1


def _expect_packages(motorcycle: bool) -> None:
    packages = {"skimage": "scikit-image"} if motorcycle else {}
    packages.update(matplotlib="matplotlib", PIL="pillow")
    missing = []
    for module, package in packages.items():
        try:
            importlib.import_module(module)
        except ImportError:
            missing.append(package)
    if missing:
        raise CommandError(f"this needs {' and '.join(missing)}; run: pip install {' '.join(missing)}")


def _row(outcome: Outcome) -> str:
    report = outcome.report
    figures = f"{outcome.seconds * 1e3:.3f} ms", f"{outcome.error:.1e}", "ok" if outcome.correct else "WRONG"
    return _ROW.format(outcome.experiment.name, report.device, report.image, report.kind, *figures)
