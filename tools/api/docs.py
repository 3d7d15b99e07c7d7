"""The names that the documentation shows, which are the ones that the project promises to keep."""

from __future__ import annotations

import re
from pathlib import Path

_CODE = re.compile(r"^```.*?^```|`[^`\n]+`", re.MULTILINE | re.DOTALL)


class Docs:
    """The READMEs for users and the pages under docs/, as the words in their examples and code spans."""

    def __init__(self, root: Path) -> None:
        pages = [root / "README.md", root / "bench" / "README.md", *(root / "docs").rglob("*.md")]
        codes = [" ".join(_CODE.findall(page.read_text(encoding="utf-8"))) for page in pages]
        self._pages = [{*re.findall(r"\w+", code), *re.findall(r"-[\w-]+", code)} for code in codes]

    def show(self, *words: str) -> bool:
        """Whether one page has all of them, such as a class and its method."""
        return any(page.issuperset(words) for page in self._pages)
