"""Whisper-tiny from samples to text, beside transformers on PyTorch and faster-whisper."""

import difflib
import sys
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


def long_speech(bench: Bench) -> Iterator[Result]:
    work, recording = "Whisper-tiny, ten minutes of speech", "long-speech.wav"
    artifact, script = compiled(bench, f"hf://{MODEL}", "speech"), BENCH / "faster_whisper_peer.py"
    text = BENCH.parent / "LICENSE"
    with Server(bench.torch, script, MODEL, text, recording, bench.threads) as peer:
        expected = peer.ask("en")["result"].split()
        with Server(bench.ours, "transcribe", artifact, recording) as zmlc:
            # One token that differs moves all later windows.
            got = zmlc.ask("en")["result"].split()
            if (same := difflib.SequenceMatcher(None, got, expected, False).ratio()) < 0.85:
                sys.exit(f"{work}: only {same:.0%} of the words are the same")
            ours, theirs = bench.medians(zmlc.case("en"), peer.case("en"), rounds=3)
    yield Row(work, ours, "faster-whisper", theirs, 1.2, aim=2.0)
