"""The recordings that Whisper's peers write for both sides."""

import subprocess
import sys

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import resample_poly

RATE = 16_000


def record(words: str, seconds: int, path: str) -> NDArray[np.float32]:
    """Writes so many seconds of the words as `espeak-ng` speaks them, and reads them back."""
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, words], check=True)
    spoken, rate = soundfile.read(path)
    soundfile.write(path, resample_poly(spoken, RATE, rate)[: RATE * seconds] * 0.8, RATE)
    samples: NDArray[np.float32] = soundfile.read(path, dtype="float32")[0]
    if len(samples) < RATE * seconds:
        sys.exit(f"the speech takes only {len(samples) / RATE:.1f} seconds")
    return samples
