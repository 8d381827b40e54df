"""Narrows a release's API to what its manual shows, which is what later releases must keep.

Usage: scripts/shown_api.py TREE JSON OUT

TREE is the release's checkout, and JSON the folder of what rustdoc wrote for it. OUT gets those
files with all else marked hidden, and `snippets.rs`, which holds the manual's Rust code.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Item = dict[str, Any]

# It describes the inside.
INTERNAL = "architecture.md"
BLOCK = re.compile(r"^```(.*)\n((?s:.*?))^```", re.MULTILINE)


@dataclass(frozen=True)
class Page:
    snippets: list[str]
    # The names in the prose's code spans, with each `Owner::member` among them.
    mentioned: set[str]
    # Those, and the names in the snippets.
    shown: set[str]


def names(code: str) -> set[str]:
    patterns = r"\w+", r"\w+::", r"::\w+", r"\b(?=(\w+::\w+))"
    return {name for pattern in patterns for name in re.findall(pattern, code)}


def read(file: Path) -> Page:
    text = file.read_text("utf-8")
    blocks = [(kind, code) for kind, code in BLOCK.findall(text) if kind.startswith("rust")]
    snippets = [code for kind, code in blocks if "ignore" not in kind]
    mentioned = names(" ".join(re.findall(r"`([^`]+)`", BLOCK.sub("", text))))
    return Page(snippets, mentioned, mentioned | names(" ".join(code for _, code in blocks)))


def members(index: dict[str, Item], owner: Item) -> Iterator[Item]:
    """A type's own methods, fields and variants."""
    inner = owner["inner"].get("struct") or owner["inner"].get("enum") or {}
    kind = inner.get("kind")
    fields = kind.get("plain", {}).get("fields", []) if isinstance(kind, dict) else []
    blocks = [index[str(block)]["inner"]["impl"] for block in inner.get("impls", [])]
    methods = [item for block in blocks if not block["trait"] for item in block["items"]]
    return (index[str(item)] for item in [*fields, *inner.get("variants", []), *methods])


def narrow(index: dict[str, Item], module: Item, pages: list[Page]) -> None:
    """Hides what no page shows."""
    for item in (index[str(child)] for child in module["inner"]["module"]["items"]):
        use = item["inner"].get("use", {})
        name = use.get("name", item["name"])
        own_pages = [page for page in pages if name in page.shown]
        is_shown = bool(own_pages) or use.get("is_glob", False)
        if "module" in item["inner"]:
            # A module shows only in a path, since its name may be an ordinary word too.
            is_shown = any({f"{name}::", f"::{name}"} & page.shown for page in pages)
            narrow(index, item, pages)
        for member in members(index, item):
            path = f"{name}::{member['name']}"
            if not any(member["name"] in it.mentioned or path in it.shown for it in own_pages):
                hide(member)
        if not is_shown:
            hide(item)


def hide(item: Item) -> None:
    item["attrs"].append({"other": "#[doc(hidden)]"})


def function(number: int, snippet: str) -> str:
    """The closure takes its error's type from the snippet, as a doctest does."""
    code = re.sub(r"^\s*#( |$)", "", snippet, flags=re.MULTILINE)
    ending = "" if "Ok::<" in code else "Ok::<(), Box<dyn std::error::Error>>(())\n"
    return f"fn snippet{number}() {{ let _ = || {{\n{code}{ending}}}; }}\n"


def main(tree: Path, described: Path, out: Path) -> None:
    files = [tree / "README.md", *sorted((tree / "docs").glob("*.md"))]
    pages = [read(file) for file in files if file.name != INTERNAL]
    out.mkdir(parents=True, exist_ok=True)
    for file in described.glob("*.json"):
        crate = json.loads(file.read_text("utf-8"))
        narrow(crate["index"], crate["index"][str(crate["root"])], pages)
        (out / file.name).write_text(json.dumps(crate), "utf-8")
    snippets = [snippet for page in pages for snippet in page.snippets]
    (out / "snippets.rs").write_text(
        "".join(map(function, range(len(snippets)), snippets)), "utf-8"
    )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
