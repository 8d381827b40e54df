"""faster-whisper's side of src/transcribe.rs. It takes the model, a text, a recording and threads.

It first writes that recording: ten minutes of the text, spoken by the `espeak-ng` program.
"""

import json
import pathlib
import subprocess
import sys
import time

import soundfile
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel
from scipy.signal import resample_poly

RATE, SECONDS = 16000, 600


def main() -> None:
    name, text, path, threads = sys.argv[1:]
    words = " ".join(pathlib.Path(text).read_text().split())
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, words], check=True)
    spoken, rate = soundfile.read(path)
    soundfile.write(path, resample_poly(spoken, RATE, rate)[: RATE * SECONDS] * 0.8, RATE)
    samples = soundfile.read(path, dtype="float32")[0]
    if len(samples) < RATE * SECONDS:
        sys.exit(f"the speech takes only {len(samples) / RATE:.1f} seconds")

    folder = f"ctranslate2-{pathlib.Path(name).name}"
    TransformersConverter(name, copy_files=["tokenizer.json"]).convert(folder, force=True)
    model = WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=int(threads))
    for line in sys.stdin:
        start = time.perf_counter()
        # Greedy, with no second try and no earlier text, as zmlc decodes.
        segments, _ = model.transcribe(
            samples, line.strip(), beam_size=1, temperature=0, condition_on_previous_text=False
        )
        heard = "".join(it.text for it in segments).strip()
        print(json.dumps({"seconds": time.perf_counter() - start, "result": heard}), flush=True)


if __name__ == "__main__":
    main()
