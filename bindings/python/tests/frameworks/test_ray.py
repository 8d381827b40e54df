import os
import runpy
import signal
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import ray

import zmlc

EXAMPLE = Path(__file__).parents[2] / "examples/embed_parquet.py"


def test_two_workers_give_one_processs_result_though_one_is_killed(family, tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-ray`"
    model, _ = family("sentences", lengths=40, batches=8)
    random, words = np.random.default_rng(0), "the cat dog sat on a mat hats".split()
    texts = [" ".join(random.choice(words, 1 + at % 9)) for at in range(8192)]
    (tmp_path / "in").mkdir()
    for first in range(0, len(texts), 512):
        table = pyarrow.table({"id": range(first, first + 512), "text": texts[first : first + 512]})
        pyarrow.parquet.write_table(table, tmp_path / f"in/{first}.parquet")

    embed = runpy.run_path(str(EXAMPLE))["embed"]

    class Mortal(embed.__globals__["Embed"]):
        """Once both workers have a batch, one of them is killed in the middle of it."""

        def __call__(self, batch):
            (tmp_path / f"{os.getpid()}.worker").touch()
            deadline = time.monotonic() + 120
            while len(workers := sorted(tmp_path.glob("*.worker"))) < 2:
                assert time.monotonic() < deadline, "the other worker got no batch"
                time.sleep(0.05)
            result = {**super().__call__(batch), "worker": [os.getpid()] * len(batch["id"])}
            if len(workers) == 2 and workers[0].stem == str(os.getpid()):
                (tmp_path / "killed").write_text(workers[0].stem)
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    embed.__globals__["Embed"] = Mortal
    with tempfile.TemporaryDirectory() as folder:
        ray.init(
            "local",
            num_cpus=4,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            embed(model, str(tmp_path / "in"), str(tmp_path / "out"), "text", 2, 1)
        finally:
            ray.shutdown()

    table = pyarrow.parquet.read_table(tmp_path / "out").sort_by("id").to_pydict()
    assert int((tmp_path / "killed").read_text()) not in table["worker"] and table["text"] == texts
    assert np.allclose(table["embedding"], zmlc.Embedder(model).embed(texts), atol=1e-5)
