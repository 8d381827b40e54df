"""Calling an artifact in a child process, so that XLA neither starts nor aborts in the host."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ._errors import CompileError, Error
from ._export import Arrays
from ._model import load
from ._program import environment


@contextlib.contextmanager
def running(artifact: Path) -> Iterator[Callable[[Arrays], list[NDArray[Any]]]]:
    """Gives a way to call it on the CPU. Arrays that it has no input for are ignored."""
    ours, theirs = multiprocessing.Pipe()
    # It finds the same modules as this process, and none in the current folder besides.
    start = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as it; it.serve()"
    # The artifact is about to be renamed or removed, so a snapshot of it would be wasted.
    variables = {"ZMLC_SNAPSHOT_LIMIT": "0"}
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-c", start, artifact, str(theirs.fileno()), *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=environment() | variables,
        )

    def call(arrays: Arrays) -> list[NDArray[Any]]:
        try:
            ours.send(arrays)
            answer = ours.recv()
        except (EOFError, OSError):
            raise CompileError(f"running the artifact ended with status {child.wait()}") from None
        if isinstance(answer, Error):
            raise answer
        return answer

    with child, ours:
        try:
            yield call
        finally:
            child.kill()


def serve() -> None:
    logging.disable()
    parent, model = Connection(int(sys.argv[2])), None
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            arrays = parent.recv()
            try:
                model = model or load(sys.argv[1], platform="cpu")
                names = [it.name for it in model.entry().signatures[0].inputs]
                parent.send(list(model(**{name: arrays[name] for name in names}).values()))
            except Error as error:
                parent.send(error)
