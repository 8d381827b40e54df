"""Classifying, embedding and searching images, and transcribing speech."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._errors import ArgumentError
from ._images import opened
from ._model import PathLike, Task
from ._text import GenerateOptions, Label, LogProbs, candidates, chunks, rows, spelled_out

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray
    from typing_extensions import Unpack

    from ._images import Picture


class Segment(NamedTuple):
    """A stretch of speech, between two times in seconds."""

    start: float
    end: float
    text: str


class _Transcript(NamedTuple):
    text: str
    language: str | None
    duration: float
    segments: list[Segment]


class Transcript(_Transcript):
    """What a recording says. `duration` is in seconds. `log_probs` and `words` are optional."""

    log_probs: Sequence[LogProbs] = ()
    words: Sequence[Segment] = ()


def _batches(pictures: Iterable[Picture], size: int) -> Iterator[list[_native.Image]]:
    return ([opened(it) for it in part] for part in chunks(pictures, size))


class ImageClassifier(Task):
    """A vision model with a head. An image is a path, a file's bytes, Pillow's, or RGB pixels."""

    @functools.cached_property
    def _handle(self) -> _native.ImageClassifier:
        return _native.ImageClassifier(self.model._handle.model)

    def _check(self) -> None:
        # CLIP and SigLIP have no head, and serve only `zero_shot`.
        if not {"embed", "embed_images"} <= self.model.entries.keys():
            super()._check()

    def classify(self, images: Iterable[Picture]) -> list[list[Label]]:
        """For each image, every label, best first."""
        parts = map(self._handle.classify, _batches(images, self._handle.largest_batch()))
        return [[Label(*it) for it in each] for part in parts for each in part]

    def zero_shot(
        self, images: Iterable[Picture], labels: Iterable[str], *, template: str | None = None
    ) -> list[list[Label]]:
        """Likewise for your own labels, with CLIP or SigLIP. `template` has `{}` for a label."""
        handle = _native.ZeroShotClassifier(self.model._handle.model, candidates(labels, template))
        parts = map(handle.classify, _batches(images, handle.largest_batch()))
        return [[Label(*it) for it in each] for part in parts for each in part]


class Detection(NamedTuple):
    """An object. `box` has its left, top, right and bottom edges, in pixels."""

    label: str
    id: int
    score: float
    box: tuple[float, float, float, float]


class Detector(Task):
    """A model that finds objects. Images are as for `ImageClassifier`."""

    @functools.cached_property
    def _handle(self) -> _native.Detector:
        return _native.Detector(self.model._handle.model)

    def detect(self, images: Iterable[Picture], *, threshold: float = 0.5) -> list[list[Detection]]:
        """For each image, the objects whose score is above `threshold`, best first."""
        found = (self._handle.detect(image, threshold) for [image] in _batches(images, 1))
        return [[Detection(*it) for it in each] for each in found]


class ImageEmbedder(Task):
    """A vision model without a head. Images are as for `ImageClassifier`."""

    @functools.cached_property
    def _handle(self) -> _native.ImageEmbedder:
        return _native.ImageEmbedder(self.model._handle.model)

    @property
    def dimension(self) -> int:
        """The floats in a vector."""
        return self._handle.dimension()

    def embed(self, images: Iterable[Picture]) -> NDArray[np.float32]:
        """A row for each image."""
        batches = _batches(images, self._handle.largest_batch())
        return rows(map(self._handle.embed, batches), self.dimension)


class Transcriber(Task):
    """Whisper, or wav2vec2."""

    @functools.cached_property
    def _handle(self) -> _native.Transcriber:
        return _native.Transcriber(self.model._handle.model)

    @property
    def sample_rate(self) -> int:
        """The model's own, in samples a second."""
        return self._handle.sample_rate()

    def transcribe(
        self,
        audio: PathLike | bytes | ArrayLike,
        *,
        sample_rate: int | None = None,
        language: str | None = None,
        translate: bool = False,
        timestamps: bool = False,
        words: bool = False,
        prompt: str = "",
        **options: Unpack[GenerateOptions],
    ) -> Transcript:
        """Of a path, a file's bytes, or one channel of floats at `sample_rate` or the model's.

        The options are a `Generator`'s. `max_tokens` counts for each 30 seconds. `words` times each
        word, and `prompt` is text that Whisper takes to come before the recording.
        """
        is_file = isinstance(audio, str | bytes | os.PathLike)
        recording = audio if is_file else (_samples(audio), sample_rate or self.sample_rate)
        how = language, prompt, (translate, timestamps, words), spelled_out(options)
        running = self._handle.start(recording, *how)  # type: ignore[arg-type]
        parts = [it for window in iter(running.advance, None) for it in window]
        transcript = Transcript(*running.transcript(), [Segment(*it[:3]) for it in parts])
        transcript.log_probs = [LogProbs(*it) for part in parts for it in part[3]]
        transcript.words = [Segment(*it) for part in parts for it in part[4]]
        return transcript


def _samples(audio: object) -> NDArray[np.float32]:
    import numpy as np

    samples = np.asarray(audio)
    if samples.dtype.kind != "f" or samples.ndim != 1:
        given = f"{samples.dtype}{list(samples.shape)}"
        raise ArgumentError(f"samples must be one row of floats from -1 to 1, but are {given}")
    return np.ascontiguousarray(samples, np.float32)
