"""Compiling, which the `zmlc` program does in a process of its own."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _jax, _torch
from ._compare import compare
from ._errors import ArgumentError, CompileError
from ._export import DynamicShapes, Sizes
from ._model import PathLike
from ._program import PROGRAM, environment
from ._progress import Progress

Names = str | Sequence[str] | None


def compile(
    source: PathLike | Sequence[PathLike] | Callable[..., Any],
    output: PathLike,
    *,
    example_inputs: object = None,
    dynamic_shapes: DynamicShapes | None = None,
    params: object = None,
    output_names: Sequence[str] | None = None,
    progress: bool | None = None,
    target: Names = None,
    weights: PathLike | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    context: int | None = None,
    dims: Mapping[str, int | Iterable[int]] | None = None,
    limit: int | None = None,
    pad: Names = None,
    batch: Names = None,
    fix: PathLike | None = None,
    precision: str | None = None,
    calibrate: PathLike | Sequence[PathLike] | None = None,
    no_kernels: bool = False,
    arg_names: PathLike | None = None,
    tap: Names = None,
    lengths: int | Iterable[int] | None = None,
    batches: int | Iterable[int] | None = None,
    tensor_parallel: int | None = None,
    cache_dtype: str | None = None,
    cache_tokens: int | None = None,
    embed: bool = False,
    rerank: bool = False,
    ignore_setting: Names = None,
) -> Path:
    """Writes an artifact, and gives its path. From `target` on, these are `zmlc compile`'s flags.

    `source` is whatever that command takes, or a PyTorch module or a JAX function. Those two need
    `example_inputs`: a tuple, or a dict by name. For each of these, `dynamic_shapes` may name the
    axes that vary, as `{0: "batch"}`; by default, the first axis of each is the `batch` dimension.
    `params` is a JAX function's first argument, and is stored as weights. `output_names` is for a
    PyTorch module. The artifact is run beside the module or function, and is not written if their
    results differ. A `range` in `dims` takes each of its sizes, in a few programs. `progress`
    turns the bars on or off; by default they show in a terminal and in a notebook.
    """
    sizes = _sizes(dims or {}, _list(batch), _list(pad))
    values = {
        "target": target,
        "weights": weights,
        "dtype": dtype,
        "quantize": quantize,
        "context": context,
        "limit": limit,
        "fix": fix,
        "precision": precision,
        "calibrate": calibrate,
        "arg-names": arg_names,
        "tap": tap,
        "lengths": None if lengths is None else _commas(lengths),
        "batches": None if batches is None else _commas(batches),
        "tensor-parallel": tensor_parallel,
        "cache-dtype": cache_dtype,
        "cache-tokens": cache_tokens,
        "ignore-setting": ignore_setting,
    }
    flags = _flags(values) + ["--no-kernels"] * no_kernels + ["--embed"] * embed
    flags += ["--rerank"] * rerank
    if not callable(source):
        if any(it is not None for it in (example_inputs, dynamic_shapes, params, output_names)):
            raise ArgumentError("only a PyTorch module or a JAX function takes example inputs")
        _run(_list(source), output, sizes, flags, output, Progress(progress))
        return Path(output)

    is_torch = "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)
    if (params if is_torch else output_names) is not None:
        raise ArgumentError(
            "`params` is for a JAX function, and `output_names` for a PyTorch module"
        )
    with _draft(Path(output), fix) as draft, tempfile.TemporaryDirectory(prefix="zmlc-") as folder:
        given = example_inputs, dynamic_shapes, sizes, Path(folder)
        with (
            _torch.export(source, output_names, *given)
            if is_torch
            else _jax.export(source, params, *given)
        ) as export:
            _run(
                export.files,
                draft,
                export.sizes,
                [*export.flags, *flags],
                output,
                Progress(progress),
            )
            name = "the module" if is_torch else "the function"
            compare(draft, export, sizes, fix, name, precision)
    return Path(output)


@contextlib.contextmanager
def _draft(output: Path, source: PathLike | None) -> Iterator[Path]:
    """A path whose file takes the place of `output` unless there is an exception."""
    real = output.resolve()
    if source is not None and Path(source).resolve() == real:
        raise CompileError(f"the output {output} is also an input")
    if real.exists() and not real.is_file():
        raise CompileError(f"cannot write {output}: it is a folder, a device or a pipe")
    try:
        folder = tempfile.TemporaryDirectory(prefix=".zmlc-", dir=real.parent)
    except OSError as cause:
        raise CompileError(f"cannot write in the folder of {output}: {cause.strerror}") from None
    with folder:
        yield (draft := Path(folder.name, real.name))
        if real.exists():
            shutil.copymode(real, draft)
        draft.replace(real)


def _sizes(dims: Mapping[str, int | Iterable[int]], batch: list[str], pad: list[str]) -> Sizes:
    """Beside a declared batch or padding, a range is the list of its sizes."""
    sizes = Sizes({}, batch, pad)
    for name, it in dims.items():
        if isinstance(it, range) and it.step == 1 and len(it) > 1 and not (batch or pad):
            sizes.dims[name] = [it[0], it[-1]]
            sizes.ranges.add(name)
        else:
            sizes.dims[name] = _numbers(it)
    return sizes


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={it}" for name, value in values.items() for it in _list(value)]


def _list(value: object) -> list[str]:
    if isinstance(value, str | bytes | os.PathLike):
        return [os.fsdecode(value)]
    if isinstance(value, Iterable):
        return [each for it in value for each in _list(it)]
    return [] if value is None else [str(value)]


def _numbers(value: int | Iterable[int]) -> list[int]:
    return list(value) if isinstance(value, Iterable) else [value]


def _commas(value: int | Iterable[int]) -> str:
    return ",".join(map(str, _numbers(value)))


def _run(
    sources: list[str],
    output: PathLike,
    sizes: Sizes,
    flags: list[str],
    shown: PathLike,
    bars: Progress,
) -> None:
    """Logs what the compiler says, a message at a time, and raises the last if it fails.

    The messages call the output `shown`.
    """
    dims = [
        f"{name}={it[0]}..{it[1]}" if name in sizes.ranges else f"{name}={_commas(it)}"
        for name, it in sizes.dims.items()
    ]
    flags = _flags({"output": output, "dim": dims, "pad": sizes.pad, "batch": sizes.batch}) + flags
    log, message = logging.getLogger("zmlc"), ""

    def report() -> None:
        if message:
            is_warning = message.startswith("warning: ")
            level = logging.WARNING if is_warning else logging.INFO
            log.log(level, "%s", message.removeprefix("warning: ").rstrip())

    with subprocess.Popen(
        [PROGRAM, "compile", *flags, "--", *sources],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment() | {"ZMLC_PROGRESS_LINES": "1"},
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():
                if bars.read(line):
                    continue
                if (
                    line.startswith("error: ")
                    or not re.match(r"error: ", message)
                    and line[0] != " "
                ):
                    report()
                    message = ""
                message += line.replace(os.fsdecode(output), os.fsdecode(shown))
        except BaseException:
            child.terminate()
            raise
        finally:
            bars.close()
    if child.returncode == 0:
        return report()
    if not message.startswith("error: "):
        raise CompileError(f"the compiler ended with status {child.returncode}\n{message}".rstrip())
    # The usage that follows a wrong flag is the command's.
    raise CompileError(message.removeprefix("error: ").split("\n\n")[0].rstrip())
