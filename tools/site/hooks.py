"""What mkdocs.yml cannot say: the pages outside docs/, the API references, and patterns in the menu.

The pages link to each other by their paths in the repository, so that they also read well without the site.
"""

from __future__ import annotations

import posixpath
import re
import runpy
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
# Each page outside docs/, and its place in the site.
OUTSIDE = {"README.md": "index.md"}
OUTSIDE.update(
    {page: page for page in ("CHANGELOG.md", "CONTRIBUTING.md", "bench/README.md", "tests/emulator/README.md")}
)

_CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]+`|\[((?:`[^`\n]+`|[^\]`])*)\]\(([^)#:\s]+)(#[^)\s]*)?\)", re.M | re.S)


def on_config(config: Any) -> None:
    config.nav = _expanded(config.nav)


def on_files(files: Files, config: Any) -> None:
    for source, place in OUTSIDE.items():
        files.append(File.generated(config, place, abs_src_path=str(ROOT / source)))
    for place, content in runpy.run_path(str(Path(__file__).with_name("references.py")))["files"](ROOT).items():
        files.append(File.generated(config, f"api/{place}", content=content))


def on_page_markdown(markdown: str, page: Any, **unused: Any) -> str:
    """Points each link at its target's place in the site. MkDocs then reports those that lead nowhere."""
    if page.file.abs_src_path is None:
        return markdown

    def relocated(match: re.Match[str]) -> str:
        text, link, anchor = match.groups("")
        target = (Path(page.file.abs_src_path).parent / link).resolve()
        if not link or not target.exists():
            return match[0]
        place = target.relative_to(DOCS) if DOCS in target.parents else OUTSIDE.get(str(target.relative_to(ROOT)))
        if place is None:  # A source file, which the site does not hold.
            return text
        return f"[{text}]({posixpath.relpath(place, posixpath.dirname(page.file.src_uri) or '.')}{anchor})"

    return _CODE_OR_LINK.sub(relocated, markdown)


def _expanded(entries: list[Any]) -> list[Any]:
    pages: list[Any] = []
    for entry in entries:
        if isinstance(entry, dict):
            pages.append({title: _expanded(part) if isinstance(part, list) else part for title, part in entry.items()})
        elif "*" in entry:
            pages += sorted(str(path.relative_to(DOCS)) for path in DOCS.glob(entry))
        else:
            pages.append(entry)
    return pages
