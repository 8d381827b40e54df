"""Embeds a file's lines with ONNX Runtime as sentence-transformers does: sorted, 32 at a time.

Usage: onnx_lines.py MODEL.onnx TOKENIZER.json TEXTS OUT.npy THREADS

It prints the time from opening the model to having written the result.
"""

import json
import pathlib
import sys
import time

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer, Truncation

BATCH, MAX_LENGTH = 32, 256


def main() -> None:
    model, vocabulary, texts, output, threads = sys.argv[1:]
    start, options = time.perf_counter(), ort.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MAX_LENGTH)
    lines = pathlib.Path(texts).read_text().splitlines()
    rows = [it.ids for it in tokenizer.compile().encode_batch(lines)]
    order, vectors = np.argsort([-len(row) for row in rows]), []
    for first in range(0, len(rows), BATCH):
        batch = [rows[index] for index in order[first : first + BATCH]]
        ids = np.array([row + [0] * (len(batch[0]) - len(row)) for row in batch])
        mask = (ids > 0).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        pooled = (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]
        vectors.append(pooled / np.linalg.norm(pooled, axis=1, keepdims=True))
    np.save(output, np.concatenate(vectors)[np.argsort(order)])
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
