"""Models whose sizes vary from call to call. The driver reads this too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Ranged:
    title: str
    # Each dimension's range.
    ranges: dict[str, tuple[int, int]]
    # The sizes at which it is measured, in the order of `ranges`.
    spread: list[tuple[int, ...]]
    # Makes the inputs for such sizes.
    draw: Callable[..., Arrays]
    flags: tuple[str, ...] = ()
    # How far its result may be off, if it magnifies rounding more than most do.
    tolerance: float | None = None


def noise(rng: np.random.Generator, *sizes: int) -> NDArray[np.float32]:
    return rng.standard_normal(sizes, np.float32)


def picture(rng: np.random.Generator, height: int, width: int) -> NDArray[np.float32]:
    """Patches of colour from 0 to 1, as `[1, 3, height, width]`."""
    patches = rng.random((1, 3, 9, 9), np.float32)
    rows, columns = (np.arange(size) * 9 // size for size in (height, width))
    grain = rng.random((height, width), np.float32) / 10
    return np.ascontiguousarray(0.9 * patches[:, :, rows][..., columns] + grain)


def phonemes(rng: np.random.Generator, count: int) -> Arrays:
    """With a blank between any two, and no noise in the voice."""
    ids = rng.integers(14, 120, (1, count)) * (np.arange(count) % 2)
    scales = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([count]), "scales": scales}


def chunks(rng: np.random.Generator, batch: int, states: int) -> Arrays:
    samples, state = noise(rng, batch, 576) / 10, noise(rng, 2, states, 128) / 10
    return {"input": samples, "state": state, "sr": np.array(16_000)}


def tokens(rng: np.random.Generator, batch: int, length: int) -> Arrays:
    ids = rng.integers(1000, 30_000, (batch, length))
    return {"input_ids": ids, "attention_mask": ids // ids, "token_type_ids": 0 * ids}


RANGED = {
    "wav2vec2": Ranged(
        "wav2vec2-base",
        {"samples": (400, 480_000)},
        [(8_123,), (47_001,), (131_313,), (301_777,)],
        lambda rng, samples: {"audio": noise(rng, 1, samples)},
    ),
    "detr": Ranged(
        "DETR",
        {"height": (64, 1333), "width": (64, 1333)},
        [(211, 307), (480, 641), (799, 533), (800, 1067)],
        lambda rng, height, width: {"pixels": 4 * picture(rng, height, width) - 2},
    ),
    "ssdlite": Ranged(
        "SSDLite with its post-processing",
        {"height": (32, 1333), "width": (32, 1333)},
        [(211, 307), (480, 641), (1080, 1211)],
        lambda rng, height, width: {"pixels": picture(rng, height, width)},
    ),
    "piper": Ranged(
        "Piper, en_US-ljspeech-medium",
        {"phonemes": (1, 512)},
        [(21,), (77,), (203,), (451,)],
        phonemes,
        ("--dim", "batch_size=1", "--limit", "4096"),
        1e-3,
    ),
    "silero": Ranged(
        "Silero VAD",
        {"input:0": (1, 64), "state:1": (1, 64)},
        [(1, 1), (5, 5), (37, 37)],
        chunks,
        ("--dim", "input:1=576"),
    ),
    "minilm": Ranged(
        "all-MiniLM-L6-v2",
        {"batch_size": (1, 32), "sequence_length": (1, 512)},
        [(1, 13), (1, 201), (7, 45), (19, 133), (29, 411)],
        tokens,
    ),
    "trees": Ranged(
        "500 boosted trees",
        {"rows": (1, 10_000)},
        [(1,), (37,), (1_001,), (7_777,)],
        lambda rng, rows: {"features": noise(rng, rows, 40)},
    ),
}
