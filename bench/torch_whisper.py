"""transformers' side of src/transcribe.rs. It takes the model, a recording and the threads.

It first writes that recording: 30 seconds of speech by the `espeak-ng` program.
"""

import json
import sys
import time

import torch
import transformers

from spoken import RATE, record

SECONDS = 30
SPEECH = """The market opens early on Saturday, and the farmers bring fruit, bread and cheese.
By nine the square is full of people, and it is hard to find a place to sit.
My brother usually buys apples, because he wants to bake a cake in the afternoon.
If the weather is good, we walk home along the river and stop at the old bridge.
From there you can see the mountains, which are still covered with snow in April.
In the evening our friends come to dinner, and we talk until it is very late."""


def main() -> None:
    name, path, threads = sys.argv[1:]
    samples = record(SPEECH, SECONDS, path)

    torch.set_num_threads(int(threads))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    for line in sys.stdin:
        start = time.perf_counter()
        with torch.inference_mode():
            features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
            ids = model.generate(features, language=line.strip())
        text = processor.decode(ids[0], skip_special_tokens=True).strip()
        print(json.dumps({"seconds": time.perf_counter() - start, "result": text}), flush=True)


if __name__ == "__main__":
    main()
