"""Packs the zmlc program and the Python module that Cargo left in BUILT into FOLDER's one wheel."""

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from wheel.wheelfile import WheelFile

ROOT = Path(__file__).resolve().parent.parent
ENTRY_POINTS = "[console_scripts]\nzmlc = zmlc._program:main\n"


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def metadata(program: Path, version: str) -> str:
    plugins = json.loads(output(program, "plugin", "list", "--json"))
    (cpu,) = (it for it in plugins if it["name"] == "cpu")
    extras = {
        "torch": ["torch>=2.9", "onnx", "onnxscript"],
        "jax": ["jax>=0.8", "onnx", "safetensors"],
    }
    needs = ["numpy>=2", "tqdm>=4.60", cpu["pinned"].replace(" ", "==")]
    needs += [f'{it}; extra == "{extra}"' for extra, each in extras.items() for it in each]
    fields = [
        "Metadata-Version: 2.4",
        "Name: zmlc",
        f"Version: {version}",
        "Summary: An ahead-of-time ML compiler on XLA, and its runtime",
        "License-Expression: Apache-2.0",
        "License-File: LICENSE",
        "Requires-Python: >=3.10",
        *(f"Provides-Extra: {it}" for it in extras),
        *(f"Requires-Dist: {it}" for it in needs),
        "Description-Content-Type: text/markdown",
    ]
    return "\n".join([*fields, "", (ROOT / "docs/python.md").read_text("utf-8")])


def platform_tag(files: list[Path]) -> str:
    """`scripts/release.sh` links for glibc 2.28. A debug build needs its own machine's."""
    needed = re.findall(r"GLIBC_2\.(\d+)", output("readelf", "--version-info", *files))
    return f"manylinux_2_{max(28, *map(int, needed))}_{platform.machine()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quick", action="store_true", help="for tests: no compression or notices")
    args = parser.parse_args()
    program = args.built / "zmlc"
    version = output(program, "--version").split()[1]

    with tempfile.TemporaryDirectory() as scratch:
        package, info = Path(scratch, "zmlc"), Path(scratch, f"zmlc-{version}.dist-info")
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "bindings/python/zmlc", package, ignore=skipped)
        files = {
            program: package / "bin/zmlc",
            args.built / "libzmlc_python.so": package / "_native.abi3.so",
        }
        for source, target in files.items():
            output("install", "-D", "--strip", source, target)

        tag = f"cp310-abi3-{platform_tag(list(files))}"
        (info / "licenses").mkdir(parents=True)
        shutil.copy(ROOT / "LICENSE", info / "licenses")
        if not args.quick:
            output(sys.executable, ROOT / "scripts/notices.py", info / "licenses", "zmlc-python")
        (info / "METADATA").write_text(metadata(program, version), "utf-8")
        (info / "entry_points.txt").write_text(ENTRY_POINTS)
        (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")

        args.folder.mkdir(parents=True, exist_ok=True)
        for old in args.folder.glob("zmlc-*.whl"):
            old.unlink()
        path = args.folder / f"zmlc-{version}-{tag}.whl"
        compression = zipfile.ZIP_STORED if args.quick else zipfile.ZIP_DEFLATED
        with WheelFile(path, "w", compression) as wheel:
            wheel.write_files(scratch)
    print(path)


if __name__ == "__main__":
    main()
