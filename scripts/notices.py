"""Writes the notices of all that is linked into the zmlc program and a library beside it.

Usage: scripts/notices.py FOLDER PACKAGE
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

NOTICE_FILE = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense)(?!.*\.rs$)", re.I)
RULE = "=" * 80


def output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def linked_crates(package: str) -> list[dict]:
    """Others' crates in the program. Macros and build scripts are not in it."""
    tree = [
        "--package=zmlc",
        f"--package={package}",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
    ]
    lines = output("cargo", "tree", "--locked", *tree).splitlines()
    linked = {tuple(line.split()[:2]) for line in lines}
    host = "--filter-platform=" + output("rustc", "--print=host-tuple")
    metadata = json.loads(output("cargo", "metadata", "--locked", "--format-version=1", host))
    return [
        crate
        for crate in metadata["packages"]
        if crate["source"] and (crate["name"], "v" + crate["version"]) in linked
    ]


def notice(crate: dict, standard_texts: Path) -> str:
    folder = Path(crate["manifest_path"]).parent
    # Nested files count too: they cover vendored code and data.
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and any(map(NOTICE_FILE.match, path.relative_to(folder).parts))
    ]
    parts = [f"{RULE}\n{crate['name']} {crate['version']}: {crate['license'] or 'see below'}"]
    if crate["license"] == "MPL-2.0":
        parts.append(f"It is used unchanged, and its source is at {crate['repository']}")
    parts += [f"--- {path.relative_to(folder)}\n\n{path.read_text('utf-8')}" for path in files]
    if not files:
        standard = standard_texts / f"{crate['license']}.txt"
        if not standard.is_file():
            sys.exit(f"error: {crate['name']} has no licence file, and {standard} does not exist")
        parts += re.findall(r"^// (Copyright .*)", (folder / "src/lib.rs").read_text("utf-8"), re.M)
        parts.append(standard.read_text("utf-8"))
    return "\n\n".join(parts)


def llvm_notice() -> str:
    if given := os.environ.get("LLVM_LICENSE"):
        return Path(given).read_text("utf-8")
    debian = Path("/usr/share/doc/llvm-22-dev/copyright")
    if not debian.is_file():
        sys.exit("error: LLVM's licence was not found\n  help: set LLVM_LICENSE to its LICENSE.TXT")
    # Debian's file names these two licences without quoting them.
    named = [Path("/usr/share/common-licenses", name) for name in ("Apache-2.0", "BSD")]
    return f"\n{RULE}\n".join(path.read_text("utf-8") for path in [debian, *named])


def main(folder: Path, package: str) -> None:
    rust = Path(output("rustc", "--print=sysroot"), "share/doc/rust")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "llvm.txt").write_text(llvm_notice(), "utf-8")
    # With its exception for programs that link it.
    gcc = Path("/usr/share/doc/libstdc++6/copyright")
    shutil.copyfile(os.environ.get("LIBSTDCXX_LICENSE", gcc), folder / "libstdc++.txt")
    shutil.copyfile(rust / "COPYRIGHT-library.html", folder / "rust-standard-library.html")
    crates = (notice(crate, rust / "licenses") for crate in linked_crates(package))
    (folder / "crates.txt").write_text("\n\n".join(crates), "utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2])
