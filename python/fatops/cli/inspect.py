"""`fatops inspect`: the GPU images in anyone's binary, and the one that a GPU would take."""

from __future__ import annotations

import argparse
import json
import re
import sys
from typing import Any, Iterable, NamedTuple

from fatops.binaries.contents import Binary, images_in, in_order, kind_of
from fatops.binaries.cuda_releases import Version
from fatops.binaries.driver import find_driver
from fatops.binaries.fit import find_fit, how_to_mend
from fatops.binaries.sources import read_source


class _Target(NamedTuple):
    label: str
    capability: int
    driver: Version | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a Linux or Windows library, program or object, a .fatbin, .cubin, wheel or folder, or a package's name",
    )
    parser.add_argument(
        "--for",
        dest="capabilities",
        action="append",
        type=_capability,
        metavar="sm_86",
        help="judge for this GPU rather than for this machine's; may be given several times",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.epilog = "The exit status is 0 if all run, 1 if one does not, and 2 if one is unreadable."


def run(arguments: argparse.Namespace) -> int:
    targets = _targets(arguments.capabilities)
    entries = []
    for source in arguments.files:
        binaries = read_source(source)
        if not binaries and not arguments.json:
            print(f"{_printable(source)}\n  no GPU kernels")
        for binary in binaries:
            entries.append(_entry(binary, targets))
            if binary.error:
                print(_printable(f"fatops inspect: cannot read {binary.path}: {binary.error}"), file=sys.stderr)
            elif not arguments.json:
                print(_text(binary, entries[-1]["targets"]))
    if arguments.json:
        print(json.dumps({"files": entries}, indent=2))
    elif not targets and any(entry["images"] for entry in entries):
        print("This machine shows no GPU. To see what one would take, add --for sm_86 or the like.")
    if any("error" in entry for entry in entries):
        return 2
    return 1 if any(entry["runs"] is False for entry in entries) else 0


def _capability(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?|compute_)?([1-9][0-9]?)\.?([0-9])[af]?", text.lower())
    if match is None or int(match[1]) < 2:
        raise argparse.ArgumentTypeError(f"expected a GPU such as sm_86 or 8.6, got {text!r}")
    return int(match[1] + match[2])


def _targets(capabilities: list[int] | None) -> list[_Target]:
    if capabilities:
        return [_Target(f"sm_{capability}", capability) for capability in dict.fromkeys(capabilities)]
    driver = find_driver()
    return [_Target(str(gpu), gpu.capability, driver.cuda) for gpu in driver.gpus] if driver else []


def _entry(binary: Binary, targets: list[_Target]) -> dict[str, Any]:
    if binary.error:
        return {"path": binary.path, "images": [], "runs": None, "selected": [], "error": binary.error}
    fits = [find_fit(binary.fatbins, target.capability, target.driver) for target in targets]
    return {
        "path": binary.path,
        "images": _described(images_in(binary.fatbins)),
        "runs": all(fit.runs for fit in fits) if fits else None,
        "selected": _described(image for fit in fits for image in fit.selected),
        "images_without_kernels": _described(images_in(binary.without_kernels)),
        "targets": [
            {
                "gpu": target.label,
                "runs": fit.runs,
                "uncertain": fit.uncertain,
                "selected": _described(fit.selected),
                "reason": fit.reason,
                "fix": None if fit.runs else how_to_mend(fit, target.capability),
            }
            for target, fit in zip(targets, fits)
        ],
    }


def _described(images: Iterable[str]) -> list[dict[str, str]]:
    return [{"arch": image, "kind": kind_of(image)} for image in in_order(images)]


def _text(binary: Binary, verdicts: list[dict[str, Any]]) -> str:
    lines = [_printable(binary.path)]
    lines += [f"  {_counted(group.count)}: {' '.join(group.images) or 'no image'}" for group in binary.fatbins]
    if binary.without_kernels:
        count = sum(group.count for group in binary.without_kernels)
        lines.append(f"  {_counted(count)} with no kernel, not counted: {' '.join(images_in(binary.without_kernels))}")
    if not binary.fatbins:
        return "\n".join([*lines, "  no GPU kernels"])
    for verdict in verdicts:
        if verdict["runs"]:
            taken = ", ".join(image["arch"] for image in verdict["selected"])
            lines.append(f"  runs on {verdict['gpu']} as {taken}: {verdict['reason']}")
        else:
            verb = "may" if verdict["uncertain"] else "does"
            lines += [f"  {verb} not run on {verdict['gpu']}: {verdict['reason']}", f"    fix: {verdict['fix']}"]
    return "\n".join(lines)


def _counted(fatbins: int) -> str:
    return "1 fatbin" if fatbins == 1 else f"{fatbins} fatbins"


def _printable(text: str) -> str:
    """A file's name may hold terminal escapes, or bytes of no encoding."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
