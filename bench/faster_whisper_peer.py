"""faster-whisper's side of src/transcribe.rs. It takes the model, a text, a recording and threads.

It first writes that recording: ten minutes of the text, spoken by the `espeak-ng` program.
"""

import json
import pathlib
import sys
import time

from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

from spoken import record

SECONDS = 600


def main() -> None:
    name, text, path, threads = sys.argv[1:]
    words = " ".join(pathlib.Path(text).read_text().split())
    samples = record(words, SECONDS, path)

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
