import json
import shutil
from pathlib import Path

import pytest

import zmlc

FIXTURES = Path(__file__).parents[3] / "tests/fixtures"
CASES = {it["source"]: it for it in json.loads((FIXTURES / "families/cases.json").read_text())}


@pytest.fixture(scope="session", autouse=True)
def only_what_pip_installed(tmp_path_factory):
    """With an empty home, the one plugin is that of its wheel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZMLC_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("ZMLC_PLATFORM", "cpu")
        patch.delenv("ZMLC_CPU_PLUGIN", raising=False)
        yield


@pytest.fixture(scope="session")
def fixtures():
    return FIXTURES


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Compiles a small model. Gives it with its first run, which has transformers' results."""

    def compile(name, **flags):
        path = tmp_path_factory.mktemp(name) / "m.zmlc"
        return zmlc.compile(FIXTURES / "families" / name, path, **flags), CASES[name]["runs"][0]

    return compile


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Compiles the StableHLO of a function `main`, with these names for its arguments."""

    def compile(text, names=None, **flags):
        folder = tmp_path_factory.mktemp("program")
        (folder / "m.mlir").write_text(f"func.func @main{text}")
        if names:
            flags["arg_names"] = folder / "names.json"
            flags["arg_names"].write_text(json.dumps(names))
        return zmlc.compile(folder / "m.mlir", folder / "m.zmlc", **flags)

    return compile


@pytest.fixture(scope="session")
def same(program):
    """A model that gives back its input `x`, of a type such as `2x3xf32`."""

    def load(type):
        text = f"(%x: tensor<{type}>) -> tensor<{type}> {{ return %x : tensor<{type}> }}"
        return zmlc.load(program(text, ["x"]))

    return load


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    for part in "llama3", "tokenizer":
        shutil.copytree(FIXTURES / "models" / part, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 1 << 17}))
    return zmlc.compile(folder, folder / "m.zmlc", context=1 << 17, lengths=8, batches=1)
