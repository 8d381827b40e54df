"""Answers a file's prompts through one `zmlc.Generator`. A case has the threads and the tokens.

Usage: python_threads.py MODEL.zmlc PROMPTS.json
"""

import json
import pathlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import zmlc


def main() -> None:
    generator = zmlc.Generator(sys.argv[1], strict=True)
    generator.warm_up()
    prompts = json.loads(pathlib.Path(sys.argv[2]).read_text())

    def answer(prompt: str, tokens: int) -> list[int]:
        generation = generator.generate(prompt, max_tokens=tokens)
        "".join(generation)
        return generation.ids

    for line in sys.stdin:
        threads, tokens = map(int, line.split())
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            texts = list(pool.map(answer, prompts, [tokens] * len(prompts)))
        seconds = (time.perf_counter() - start) / sum(map(len, texts))
        print(json.dumps({"seconds": seconds, "result": texts}), flush=True)


if __name__ == "__main__":
    main()
