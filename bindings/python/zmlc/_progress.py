"""Bars for the compiler's downloads and programs."""

from __future__ import annotations

import re
import sys
from typing import Any

from tqdm.auto import tqdm


class Progress:
    """By default it shows in a terminal and in a notebook."""

    def __init__(self, shown: bool | None) -> None:
        if shown is None:
            shown = "ipykernel" in sys.modules or sys.stderr is not None and sys.stderr.isatty()
        self._shown, self._title = shown, ""
        self._bar: tqdm[Any] | None = None

    def read(self, line: str) -> bool:
        """Takes a line of the compiler's, and says whether it is of no other use."""
        if found := re.match(r"progress: (\d+) (\d+) (.*)", line):
            self._move(f"downloading {found[3]}", int(found[1]), int(found[2]), "B")
            return True
        if found := re.match(r"(compiling .*?)(?: \((\d+) of (\d+)\))?( for .*)", line):
            self._move(found[1] + found[4], int(found[2] or 1) - 1, int(found[3] or 1), "program")
        return False

    def _move(self, title: str, done: int, total: int, unit: str) -> None:
        if title != self._title and self._shown:
            self.close()
            self._title = title
            self._bar = tqdm(
                desc=title, total=total, unit=unit, unit_scale=unit == "B", leave=False
            )
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
