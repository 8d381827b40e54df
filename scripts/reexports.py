"""Fails if a crate has stopped re-exporting an item of another, which cargo-semver-checks misses.

Usage: scripts/reexports.py BASELINE.json CURRENT.json, both written by rustdoc.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path


def documented(index: dict, module: dict, path: str) -> Iterator[tuple[str, bool]]:
    """The path of each documented item below a module, and whether it is another crate's."""
    for item in (index[str(child)] for child in module["inner"]["module"]["items"]):
        if item["visibility"] != "public" or "doc(hidden)" in json.dumps(item["attrs"]):
            continue
        if use := item["inner"].get("use"):
            name = use["name"] + ("::*" if use["is_glob"] else "")
            yield f"{path}::{name}", index.get(str(use["id"]), {}).get("crate_id") != 0
        else:
            yield f"{path}::{item['name']}", False
            if "module" in item["inner"]:
                yield from documented(index, item, f"{path}::{item['name']}")


def read(file: str) -> list[tuple[str, bool]]:
    crate = json.loads(Path(file).read_text("utf-8"))
    root = crate["index"][str(crate["root"])]
    return list(documented(crate["index"], root, root["name"]))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    kept = {path for path, _ in read(sys.argv[2])}
    if lost := [path for path, foreign in read(sys.argv[1]) if foreign and path not in kept]:
        sys.exit("error: no longer exported: " + ", ".join(lost))
