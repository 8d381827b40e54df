"""The `zmlc` program that the wheel holds, and the plugin that pip installed for it."""

import os
import signal
import sys
from pathlib import Path

from . import _native

PROGRAM = Path(__file__).with_name("bin") / "zmlc"


def find_plugin() -> Path | None:
    """It also tells this process's runtime."""
    folders = [str(Path(__file__).parent.parent), *filter(None, sys.path)]
    return _native.search_packages([os.path.abspath(folder) for folder in folders])


def environment() -> dict[str, str]:
    plugin = find_plugin()
    return {**os.environ, **({"ZMLC_CPU_PLUGIN": str(plugin)} if plugin else {})}


def main() -> None:
    # Python ignores these, and a program would inherit that.
    for ignored in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(PROGRAM, ["zmlc", *sys.argv[1:]], environment())
