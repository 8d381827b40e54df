"""Generating, embedding and classifying text."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from . import _native
from ._errors import ArgumentError, Error
from ._images import in_part
from ._model import LoadOptions, Model, PathLike, Task, check_counts

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

_Item = TypeVar("_Item")
# The texts of one native call. Those of like lengths among them share a batch.
_TEXTS = 256


class GenerateOptions(TypedDict, total=False):
    """The default is greedy. `sample` takes the model's own way of sampling."""

    max_tokens: int | None
    temperature: float | None
    sample: bool
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    log_probs: int | None
    json_schema: Mapping[str, Any] | None
    speculate: bool | None


class LogProbs(NamedTuple):
    """A chosen token, and the likeliest tokens in its place."""

    id: int
    log_prob: float
    top: list[tuple[int, float]]


class Label(NamedTuple):
    """A class, with its place among the model's."""

    label: str
    id: int
    score: float


class Span(NamedTuple):
    """The label of `text[start:end]`."""

    start: int
    end: int
    label: str
    score: float


class Generation:
    """Iterates over pieces of text as they are ready. Dropping it stops the work."""

    def __init__(self, handle: _native.Generation) -> None:
        self._handle = handle

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> str:
        while (piece := self._handle.advance()) is not None:
            if piece:
                return piece
        raise StopIteration

    @property
    def ids(self) -> list[int]:
        """The new tokens so far, without a stop token."""
        return self._handle.ids()

    @property
    def log_probs(self) -> list[LogProbs]:
        """Those of each of `ids`, if they were asked for."""
        return [LogProbs(*it) for it in self._handle.log_probs()]

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were in the cache already."""
        return self._handle.counts()[0]

    @property
    def drafted_tokens(self) -> int:
        """How many guessed tokens the model has checked."""
        return self._handle.counts()[1]

    @property
    def accepted_tokens(self) -> int:
        """How many of those were right."""
        return self._handle.counts()[2]

    @property
    def finish(self) -> str | None:
        """At the end, "stop_token", "stop_string", "max_tokens", "context_full" or "failed"."""
        return self._handle.finish()


class Generator(Task):
    """A language model. Threads that share it share its steps.

    `draft` is a smaller model with the same tokens, whose guesses let each step check several.
    `cache_memory` is the most bytes for the cache, by default half of what is free.
    """

    def __init__(
        self,
        model: Model | PathLike,
        *,
        draft: Generator | Model | PathLike | None = None,
        cache_memory: int | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        check_counts(cache_memory=cache_memory)
        if draft is not None and not isinstance(draft, Generator):
            draft = Generator(draft) if isinstance(draft, Model) else Generator(draft, **options)
        self._draft, self._cache_memory = draft, cache_memory
        super().__init__(model, **options)

    @functools.cached_property
    def _handle(self) -> _native.Generator:
        draft = None if self._draft is None else self._draft._handle
        return _native.Generator(self.model._handle.model, draft, self._cache_memory)

    @property
    def capacity(self) -> int:
        """`context`, or less if the cache is smaller."""
        return self._handle.capacity()

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its continuation."""
        return self._handle.context()

    def generate(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> Generation:
        """Continues a text, or a list of tokens."""
        return Generation(self._handle.generate(self._ids(prompt), spelled_out(options)))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        control_tokens: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Generation:
        """Answers messages in OpenAI's form. `tools` and `variables` go to the chat template.

        A part of a message may be `{"type": "image", "image": ...}`, or an `image_url` with data.
        A message's text stays text, unless `control_tokens` lets it spell special tokens.
        """
        turns = [_message(it) for it in messages]
        given = json.dumps([[it[0] for it in turns], list(tools), dict(variables or {})])
        more = [it[1] for it in turns]
        return Generation(self._handle.chat(given, more, control_tokens, spelled_out(options)))

    def logits(self, prompt: str | Sequence[int]) -> NDArray[np.float32]:
        """The score of each token that could come next."""
        return self._handle.logits(self._ids(prompt))

    def encode(self, text: str) -> list[int]:
        """The tokens of a text. One of over 1 MiB that cannot fit in the context is refused."""
        return self._handle.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens."""
        return self._handle.decode(self._ids(ids))

    def warm_up(self) -> None:
        """Loads and runs every program now, so that no generation has to wait for that."""
        self._handle.warm_up()

    def _ids(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            return self._handle.prompt(prompt)
        if isinstance(prompt, bytes) or not all(0 <= it < 1 << 32 for it in prompt):
            raise ArgumentError("a prompt is a str, or a list of the model's tokens")
        return list(prompt)


def spelled_out(options: Mapping[str, Any]) -> dict[str, object]:
    if unknown := options.keys() - GenerateOptions.__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)!r}")
    given = {name: value for name, value in options.items() if value is not None}
    counts = {name: given.pop(name, None) for name in ["max_tokens", "top_k", "seed", "log_probs"]}
    check_counts(**counts)
    stop, schema = given.pop("stop", []), given.pop("json_schema", None)
    return {
        **counts,
        "sample": given.pop("sample", False),
        "speculate": given.pop("speculate", None),
        "stop": [stop] if isinstance(stop, str) else stop,
        "logit_bias": dict(given.pop("logit_bias", {})),
        "json_schema": None if schema is None else json.dumps(schema),
        "numbers": given,
    }


def _message(message: Mapping[str, Any]) -> tuple[object, list[tuple[_native.Image, str]]]:
    """The message up to its first image, and each image with the text after it."""
    try:
        calls = [
            {"id": "", **it, **it.get("function", {})} for it in message.get("tool_calls") or []
        ]
        for call in calls:
            if isinstance(call["arguments"], str):
                call["arguments"] = json.loads(call["arguments"])
        content = (message.get("content") or "") if calls else message["content"]
        texts, images = [""], []
        for part in [{"text": content}] if isinstance(content, str) else content:
            if part.get("type") in ("image", "image_url"):
                images.append(in_part(part))
                texts.append("")
            else:
                texts[-1] += part["text"]
        more = list(zip(images, texts[1:], strict=True))
        return {**message, "content": texts[0], "tool_calls": calls}, more
    except Error:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise ArgumentError(f"a message needs a role and text as its content: {cause!r}") from None


def chunks(items: Iterable[_Item], size: int = _TEXTS) -> Iterator[list[_Item]]:
    """Between two of them, Python can see a signal."""
    if isinstance(items, str | bytes):
        raise ArgumentError("it takes a list, even of one item")
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def _parts(items: Iterable[_Item]) -> Iterator[tuple[int, list[_Item]]]:
    """Each chunk after the place of its first item, by which a warning names a text."""
    return zip(itertools.count(0, _TEXTS), chunks(items), strict=False)


def rows(parts: Iterable[NDArray[np.float32]], width: int) -> NDArray[np.float32]:
    import numpy as np

    return np.concatenate([np.empty((0, width), np.float32), *parts])


class Embedder(Task):
    """A text embedding model."""

    @functools.cached_property
    def _handle(self) -> _native.Embedder:
        return _native.Embedder(self.model._handle.model)

    @property
    def dimension(self) -> int:
        """The floats in a vector."""
        return self._handle.dimension()

    def embed(self, texts: Iterable[str], *, prompt: str | None = None) -> NDArray[np.float32]:
        """A row for each text. `prompt` names one of the model's.

        A text that is too long is cut, with a warning on the logger `zmlc`.
        """
        return rows((self._handle.embed(part, prompt) for part in _parts(texts)), self.dimension)


def candidates(
    labels: Iterable[str], template: str | None, independent: bool = False
) -> tuple[list[str], str | None, bool]:
    return list(itertools.chain.from_iterable(chunks(labels))), template, independent


def _pairs(texts: Iterable[str | tuple[str, str]]) -> list[tuple[str, str | None]]:
    return [(it, None) if isinstance(it, str) else it for it in texts]


class Classifier(Task):
    """A model that labels texts, pairs of texts or tokens, or that ranks texts.

    A text or a pair that is too long is cut, with a warning on the logger `zmlc`.
    """

    @functools.cached_property
    def _handle(self) -> _native.Classifier:
        return _native.Classifier(self.model._handle.model)

    def classify(self, texts: Iterable[str | tuple[str, str]]) -> list[list[Label]]:
        """For each text or pair, every label, best first."""
        parts = ((at, _pairs(part)) for at, part in _parts(texts))
        return [[Label(*it) for it in each] for p in parts for each in self._handle.classify(p)]

    def zero_shot(
        self,
        texts: Iterable[str],
        labels: Iterable[str],
        *,
        template: str | None = None,
        multi_label: bool = False,
    ) -> list[list[Label]]:
        """Likewise for your own labels, with a model of entailment. `template` has `{}` for one."""
        given, each = candidates(labels, template, multi_label), chunks(texts, 1)
        return [[Label(*it) for it in self._handle.zero_shot(text, given)] for [text] in each]

    def tag(self, texts: Iterable[str], *, entities: bool = True) -> list[list[Span]]:
        """For each text, its entities, or else the label of each of its tokens."""
        parts = (self._handle.tag((at, _pairs(part)), entities) for at, part in _parts(texts))
        return [[Span(*it) for it in each] for part in parts for each in part]

    def rerank(self, query: str, texts: Iterable[str]) -> list[tuple[int, float]]:
        """The place and the score of each text, best first."""
        parts = (self._handle.relevance(query, part) for part in _parts(texts))
        return sorted(enumerate(itertools.chain.from_iterable(parts)), key=lambda it: -it[1])
