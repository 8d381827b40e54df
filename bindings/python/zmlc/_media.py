"""Classifying and embedding images, and transcribing speech."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._errors import ArgumentError
from ._model import PathLike, Task
from ._text import GenerateOptions, Label, LogProbs, chunks, rows, spelled_out

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray
    from typing_extensions import Unpack

    Picture = PathLike | bytes | ArrayLike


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
    """What a recording says. `duration` is in seconds. `log_probs` has each token's, if asked."""

    log_probs: Sequence[LogProbs] = ()


def _image(picture: Picture) -> _native.Image:
    import numpy as np

    if isinstance(picture, str | os.PathLike):
        return _native.Image.open(picture)
    if isinstance(picture, bytes):
        return _native.Image.decode(picture)
    # Pillow's images come in many modes.
    pixels = np.asarray(picture.convert("RGB") if hasattr(picture, "convert") else picture)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        given = f"{pixels.dtype}{list(pixels.shape)}"
        raise ArgumentError(f"pixels must be uint8[height, width, 3], but are {given}")
    return _native.Image.from_rgb(pixels.shape[1], pixels.shape[0], pixels.tobytes())


def _batches(pictures: Iterable[Picture], size: int) -> Iterator[list[_native.Image]]:
    return ([_image(it) for it in part] for part in chunks(pictures, size))


class ImageClassifier(Task):
    """A vision model with a head. An image is a path, a file's bytes, Pillow's, or RGB pixels."""

    @functools.cached_property
    def _handle(self) -> _native.ImageClassifier:
        return _native.ImageClassifier(self.model._handle.model)

    def classify(self, images: Iterable[Picture]) -> list[list[Label]]:
        """For each image, every label, best first."""
        parts = map(self._handle.classify, _batches(images, self._handle.largest_batch()))
        return [[Label(*it) for it in each] for part in parts for each in part]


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
    """Whisper."""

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
        **options: Unpack[GenerateOptions],
    ) -> Transcript:
        """Of a path, a file's bytes, or one channel of floats at `sample_rate` or the model's.

        The options are a `Generator`'s. `max_tokens` counts for each 30 seconds.
        """
        is_file = isinstance(audio, str | bytes | os.PathLike)
        recording = audio if is_file else (_samples(audio), sample_rate or self.sample_rate)
        how = language, translate, timestamps, spelled_out(options)
        running = self._handle.start(recording, *how)  # type: ignore[arg-type]
        parts = [it for window in iter(running.advance, None) for it in window]
        transcript = Transcript(*running.transcript(), [Segment(*it[:3]) for it in parts])
        transcript.log_probs = [LogProbs(*it) for part in parts for it in part[3]]
        return transcript


def _samples(audio: object) -> NDArray[np.float32]:
    import numpy as np

    samples = np.asarray(audio)
    if samples.dtype.kind != "f" or samples.ndim != 1:
        given = f"{samples.dtype}{list(samples.shape)}"
        raise ArgumentError(f"samples must be one row of floats from -1 to 1, but are {given}")
    return np.ascontiguousarray(samples, np.float32)
