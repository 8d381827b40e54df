"""Adds a column of embeddings to a Parquet data set, with Ray Data.

Every node needs zmlc installed, and the artifact at the same path. A worker that dies is replaced,
and its batch is done again.
"""

import argparse
from pathlib import Path
from typing import Any

import ray

import zmlc


class Embed:
    """Ray makes one in each worker, from a pickle that holds only the artifact's path."""

    def __init__(self, embedder: zmlc.Embedder, column: str) -> None:
        self.embedder, self.column = embedder, column

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        texts = ["" if text is None else text for text in batch[self.column]]
        return {**batch, "embedding": self.embedder.embed(texts)}


def embed(model: Path, source: str, target: str, column: str, workers: int, threads: int) -> None:
    # Texts are few bytes but much work, so Ray's own blocks could leave all to one worker.
    rows = ray.data.read_parquet(source).repartition(target_num_rows_per_block=1024)
    rows = rows.map_batches(
        Embed,
        fn_constructor_args=(zmlc.Embedder(model, threads=threads), column),
        batch_size=256,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
    )
    rows.write_parquet(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an embedding model's artifact")
    parser.add_argument("source", help="a Parquet file or folder")
    parser.add_argument("target", help="the folder to write")
    parser.add_argument("--column", default="text", help="the one that has the texts")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    embed(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
