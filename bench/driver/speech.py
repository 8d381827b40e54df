"""Whisper-tiny from samples to text, beside transformers on PyTorch."""

from collections.abc import Iterator

from driver.models import compiled
from driver.report import Result, Row
from driver.sides import BENCH, Bench, Server, require_equal

MODEL, RECORDING = "openai/whisper-tiny", "speech.wav"


def transcribe(bench: Bench) -> Iterator[Result]:
    work, artifact = "Whisper-tiny, 30 s of speech", compiled(bench, f"hf://{MODEL}", "speech")
    with Server(bench.torch, BENCH / "torch_whisper.py", MODEL, RECORDING, bench.threads) as torch:
        # The peer has written the recording once it answers.
        torch.ask("en")
        with Server(bench.ours, "transcribe", artifact, RECORDING) as zmlc:
            ours, theirs = zmlc.case("en"), torch.case("en")
            require_equal(work, ours, theirs)
            seconds, peer_seconds = bench.medians(ours, theirs, rounds=9)
    yield Row(work, seconds, "transformers on PyTorch", peer_seconds, goal=1.5)
