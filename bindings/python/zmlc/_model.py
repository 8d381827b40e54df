"""Loading an artifact, and calling its entries."""

from __future__ import annotations

import functools
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypedDict

from . import _native
from ._errors import ArgumentError
from ._native import Buffer
from ._ops import CustomOp, native
from ._program import find_plugin

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import Unpack

PathLike = str | os.PathLike[str]


class LoadOptions(TypedDict, total=False):
    """Those of `load`, which the tasks take too."""

    platform: str | None
    threads: int | None
    device: int
    strict: bool
    weights: PathLike | None
    seed: int | None
    ops: Sequence[CustomOp]


class Parameter(NamedTuple):
    """An input or an output. `dtype` is NumPy's name for it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    donated: bool


class Signature(NamedTuple):
    """What one of an entry's programs takes and gives."""

    inputs: list[Parameter]
    outputs: list[Parameter]


@functools.cache
def _platform(kind: str | None, threads: int | None) -> _native.Platform:
    find_plugin()
    return _native.Platform(kind, threads)


class Reloading:
    """Its `_handle` belongs to one process. In another, it is made again when first needed."""

    def __new__(cls, *_: object, **__: object) -> Any:  # noqa: ANN401
        _LIVE.add(made := super().__new__(cls))
        return made

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_handle"}


_LIVE: weakref.WeakSet[Reloading] = weakref.WeakSet()


def _after_fork() -> None:
    _platform.cache_clear()
    for each in _LIVE:
        vars(each).pop("_handle", None)


os.register_at_fork(after_in_child=_after_fork)


def load(path: PathLike, **options: Unpack[LoadOptions]) -> Model:
    """Opens an artifact. Each of its programs loads when it is first needed.

    `platform` is "cpu", "cuda", "rocm" or "tpu"; the default is the best there is. `threads` is for
    the CPU, and `device` counts the platform's devices. `strict` refuses to compile a program that
    has no native code for this machine. `weights` is a file for an artifact that stores none.
    `seed` makes the model's random operators repeatable. `ops` serve its custom calls.
    """
    return Model(path, **options)


class _Loaded(NamedTuple):
    model: _native.Model
    callers: dict[str, _native.Caller]
    default: str
    call: Callable[..., object]


def _missing(name: str, known: list[str], /, *_: object, **__: object) -> NoReturn:
    raise ArgumentError(f"there is no entry {name!r}; there are {', '.join(map(repr, known))}")


class Model(Reloading):
    """A loaded artifact, as `load` gives it. It pickles as its path and its options."""

    def __init__(
        self,
        path: PathLike,
        *,
        platform: str | None = None,
        threads: int | None = None,
        device: int = 0,
        strict: bool = False,
        weights: PathLike | None = None,
        seed: int | None = None,
        ops: Sequence[CustomOp] = (),
    ) -> None:
        check_counts(threads=threads, device=device, seed=seed)
        self.path = Path(path).absolute()
        self._platform = platform, threads
        self._options = device, strict, None if weights is None else Path(weights).absolute()
        self._seed, self._ops = seed, list(ops)
        self._handle  # noqa: B018

    @functools.cached_property
    def _handle(self) -> _Loaded:
        state = self._seed, [native(it) for it in self._ops]
        model = _native.Model(self.path, _platform(*self._platform), *self._options, state)
        callers = {name: _native.Caller(model, name) for name in model.entries()}
        default = next(iter(callers)) if len(callers) == 1 else "main"
        call = callers.get(default) or functools.partial(_missing, default, list(callers))
        return _Loaded(model, callers, default, call)

    @property
    def platform(self) -> str:
        """The one that it runs on."""
        return self._handle.model.platform()

    @property
    def entries(self) -> dict[str, Entry]:
        """By their names."""
        return {name: Entry(self, name) for name in self._handle.callers}

    def entry(self, name: str | None = None) -> Entry:
        """The default is the only entry, or else `main`."""
        name = self._handle.default if name is None else name
        if name not in self._handle.callers:
            _missing(name, list(self._handle.callers))
        return Entry(self, name)

    if TYPE_CHECKING:

        def __call__(self, /, *inputs: object, **named: object) -> dict[str, NDArray[Any]]:
            """Calls the default entry."""

    else:
        # A Python function in between would add a tenth to a small call.
        __call__ = property(operator.attrgetter("_handle.call"))

    def upload(self, array: object) -> Buffer:
        """Copies an array to the device."""
        return self._handle.model.upload(array)

    def __repr__(self) -> str:
        return f"zmlc.Model({str(self.path)!r})"


class Entry:
    """Something to call. It has a few programs, of which the sizes of a call pick one."""

    def __init__(self, model: Model, name: str) -> None:
        self.model, self.name = model, name

    @property
    def _caller(self) -> _native.Caller:
        return self.model._handle.callers[self.name]

    @property
    def signatures(self) -> list[Signature]:
        """One for each program."""
        return [
            Signature(*([Parameter(a, b, tuple(c), d) for a, b, c, d in side] for side in sides))
            for sides in self._caller.signatures()
        ]

    @property
    def ranges(self) -> dict[str, range]:
        """The sizes that each call chooses. A signature has the largest for such an axis."""
        return {name: range(least, most + 1) for name, least, most in self._caller.ranges()}

    def __call__(self, /, *inputs: object, **named: object) -> dict[str, NDArray[Any]]:
        """Takes NumPy arrays, DLPack tensors, buffers, numbers and lists, by place or by name."""
        return self._caller(*inputs, **named)

    def on_device(self, /, *inputs: object, **named: object) -> dict[str, Buffer]:
        """A call whose results stay on the device."""
        return self._caller.on_device(*inputs, **named)

    def zeros(self, name: str) -> dict[str, Buffer]:
        """For an input, or for all those under a name such as `cache`, in the first signature."""
        inputs = [it.name for it in self.signatures[0].inputs]
        names = [it for it in inputs if f"{it}.".startswith(f"{name}.")] or [name]
        return dict(zip(names, self._caller.zeros(names), strict=True))

    def preload(self) -> None:
        """Loads every program now, so that no call has to."""
        self._caller.preload()

    def __repr__(self) -> str:
        return f"{self.model!r}.entry({self.name!r})"


class Task(Reloading):
    """Of an artifact's path and the options of `load`, or of a model."""

    def __init__(self, model: Model | PathLike, **options: Unpack[LoadOptions]) -> None:
        if isinstance(model, Model) and options:
            raise ArgumentError("a model is loaded already, and takes no options")
        self.model = model if isinstance(model, Model) else Model(model, **options)
        self._check()

    def _check(self) -> None:
        """Fails unless the model can do this task."""
        self._handle  # noqa: B018

    @functools.cached_property
    def _handle(self) -> object:
        raise NotImplementedError


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not 0 <= count < 1 << 64:
            raise ArgumentError(f"`{name}` cannot be {count}")
