"""What was measured, as Markdown and as JSON."""

import importlib.metadata
import json
import pathlib
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeVar

from driver.sides import Bench, run

Unit = Literal["call", "token", "node", "byte"]


@dataclass
class Peak:
    """The nominal floating-point operations in a unit of work, and the processor's best rate."""

    operations: float
    operations_per_second: float


@dataclass
class Row:
    """Two sides' seconds for one unit of the same work, and the least speed ratio that will do.

    A peer that cannot be held to zmlc's level has no seconds, and then the goal does not apply.
    """

    work: str
    seconds: float
    peer: str
    peer_seconds: float | None
    goal: float
    unit: Unit = "call"
    # The ratio to work towards. Missing it fails nothing.
    aim: float | None = None
    peak: Peak | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.peer_seconds is None else self.peer_seconds / self.seconds

    @property
    def share(self) -> float | None:
        if self.peak is None:
            return None
        return self.peak.operations / self.seconds / self.peak.operations_per_second

    @property
    def met(self) -> bool:
        return self.ratio is None or self.ratio >= self.goal

    def cells(self) -> list[str]:
        share = ""
        if self.peak:
            share = f"{self.share:.0%} of {self.peak.operations_per_second / 1e9:.0f} GFLOP/s"
        ours = [self.work, figure(self.seconds, self.unit), share]
        if self.peer_seconds is None:
            return [*ours, f"{self.peer} cannot be held", "", "", "", ""]
        theirs = figure(self.peer_seconds, self.unit)
        goal = f"{self.goal:.3g}x" * (self.goal > 0) + ("" if self.met else " (missed)")
        aim = f"{self.aim:.3g}x" if self.aim else ""
        return [*ours, self.peer, theirs, f"{self.ratio:.3g}x", goal, aim]


@dataclass
class Share:
    """A decode rate as a share of the limit that reading every weight for each token sets."""

    work: str
    weight_bytes: int
    read_bytes_per_second: float
    seconds: float
    peer_seconds: float | None
    goal: float
    aim: float

    @property
    def limit_seconds(self) -> float:
        return self.weight_bytes / self.read_bytes_per_second

    @property
    def share(self) -> float:
        return self.limit_seconds / self.seconds

    @property
    def met(self) -> bool:
        return self.share >= self.goal

    def cells(self) -> list[str]:
        return [
            self.work,
            f"{self.weight_bytes / 1e6:.1f} MB",
            figure(1 / self.read_bytes_per_second, "byte"),
            figure(self.limit_seconds, "token"),
            f"{self.share:.0%}",
            "" if self.peer_seconds is None else f"{self.limit_seconds / self.peer_seconds:.0%}",
            f"{self.goal:.0%}" + ("" if self.met else " (missed)"),
            f"{self.aim:.0%}",
        ]


@dataclass
class Check:
    """A figure that must not exceed a limit. `basis` says where the limit comes from."""

    work: str
    value: float
    limit: float
    basis: str
    unit: str = ""

    @property
    def met(self) -> bool:
        return self.value <= self.limit

    def cells(self) -> list[str]:
        value, limit = (f"{n:.5g} {self.unit}".strip() for n in (self.value, self.limit))
        return [self.work, value, limit + ("" if self.met else " (missed)"), self.basis]


def against(ratio: float, goal: float) -> str:
    return f"{ratio:.2f}x" + ("" if ratio >= goal else " (missed)")


@dataclass
class Model:
    """One of the zoo in f32. From Python it must match the faster peer, in no more memory."""

    work: str
    aside: bool
    seconds: float
    command: float
    server: float
    onnx: float
    openvino: float
    peak: Peak
    memory: int
    # ONNX Runtime's, and the plugin's own.
    memory_limit: int

    @property
    def ratio(self) -> float:
        return min(self.onnx, self.openvino) / self.seconds

    @property
    def met(self) -> bool:
        return self.ratio >= 1 and self.memory <= self.memory_limit

    def cells(self) -> list[str]:
        times = self.seconds, self.command, self.server, self.onnx, self.openvino
        memory = f"{self.memory / 1e6:.0f} of {self.memory_limit / 1e6:.0f} MB"
        return [
            self.work + (", set aside" if self.aside else ""),
            *(figure(seconds, "call") for seconds in times),
            against(self.ratio, 1),
            f"{self.peak.operations / self.seconds / self.peak.operations_per_second:.0%}",
            memory + ("" if self.memory <= self.memory_limit else " (missed)"),
        ]


@dataclass
class Narrow:
    """One of the zoo in bf16, beside OpenVINO as it comes, with each one's distance from f32."""

    work: str
    seconds: float
    openvino: float
    # In f32.
    onnx: float
    error: float
    openvino_error: float

    @property
    def ratio(self) -> float:
        return self.openvino / self.seconds

    @property
    def met(self) -> bool:
        """Where OpenVINO keeps to f32, it sets no limit."""
        return self.error <= self.openvino_error or self.openvino_error < 1e-4

    def cells(self) -> list[str]:
        return [
            self.work,
            *(figure(seconds, "call") for seconds in (self.seconds, self.openvino)),
            f"{self.ratio:.2f}x",
            f"{self.error:.2%}" + ("" if self.met else " (missed)"),
            f"{self.openvino_error:.2%}",
        ]


@dataclass
class Integers:
    """A quantized file, with each side's distance from the f32 model. OpenVINO cannot read all."""

    work: str
    aside: bool
    seconds: float
    onnx: float
    openvino: float | None
    error: float
    onnx_error: float

    @property
    def ratio(self) -> float:
        return min(self.onnx, self.openvino or self.onnx) / self.seconds

    @property
    def met(self) -> bool:
        return self.ratio >= 1

    def cells(self) -> list[str]:
        times = self.seconds, self.onnx, self.openvino
        return [
            self.work + (", set aside" if self.aside else ""),
            *("" if seconds is None else figure(seconds, "call") for seconds in times),
            against(self.ratio, 1),
            *(f"{error:.2%}" for error in (self.error, self.onnx_error)),
        ]


@dataclass
class Cores:
    """Not a measurement, and so without a goal."""

    work: str
    serial_share: float
    jobs: int
    task_seconds: float
    # Over one thread.
    gains: list[float]
    met: bool = True

    def cells(self) -> list[str]:
        own = f"{self.serial_share:.1%}", str(self.jobs), figure(self.task_seconds, "call")
        return [self.work, *own, *(f"{gain:.1f}x" for gain in self.gains)]


@dataclass
class Mean:
    """The geometric mean of some speed ratios, and the least of them."""

    work: str
    peer: str
    ratio: float
    worst: float
    goal: float
    aim: float

    @property
    def met(self) -> bool:
        return self.ratio >= self.goal

    def cells(self) -> list[str]:
        figures = (f"{it:.3g}x" for it in (self.worst, self.goal, self.aim))
        return [self.work, self.peer, against(self.ratio, self.goal), *figures]


Result = Row | Share | Check | Model | Narrow | Integers | Cores | Mean
Kind = TypeVar("Kind", Row, Share, Check)

HEADERS: dict[type[Result], str] = {
    Row: "Work | zmlc | Share of peak | Peer | Its figure | Speed ratio | Goal | Aim",
    Share: "Decode | Weights | Read bandwidth | Limit | zmlc's share | llama.cpp's | Goal | Aim",
    Check: "Check | zmlc | At most | Which is",
    Model: "Model, in f32 | From Python | The command | The server | ONNX Runtime | OpenVINO"
    " | Speed ratio | Share of peak | Peak memory",
    Narrow: "Model, in bf16 | zmlc | OpenVINO | Speed ratio | zmlc's error | OpenVINO's",
    Integers: "Model, in int8 | zmlc | ONNX Runtime | OpenVINO | Speed ratio | zmlc's error"
    " | ONNX Runtime's",
    Cores: "Model, as modelled | Serial share | Jobs | Median task | 2 workers | 16 | 64",
    Mean: "Mean | Peer | Geometric mean | Worst | Goal | Aim",
}


def figure(seconds: float, unit: Unit) -> str:
    match unit:
        case "token":
            return f"{1 / seconds:.1f} tok/s"
        case "node":
            return f"{seconds * 1e9:.0f} ns per node"
        case "byte":
            return f"{1e-9 / seconds:.1f} GB/s"
        case "call":
            return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def machine(bench: Bench) -> dict[str, Any]:
    """The CPU, and the version of each side."""
    cpuinfo = pathlib.Path("/proc/cpuinfo").read_text()
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo, re.MULTILINE))
    versions = json.loads(run(bench.peer, "versions"))
    system_info = versions.pop("system_info")
    versions |= {
        name: importlib.metadata.version(name) for name in ("jax", "onnxruntime", "openvino")
    }
    return {
        # A virtual machine's model name often leaves out the generation.
        "cpu": f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})",
        "threads": bench.threads,
        "versions": {"zmlc": run(bench.zmlc, "--version").decode().split()[1]} | versions,
        "llama_system_info": system_info,
    }


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in [header, *rows]]
    return "".join(["\n", lines[0], "|---" * len(header) + "|\n", *lines[1:]]) if rows else ""


@dataclass
class Section:
    """What was measured at one level."""

    level: str
    held: bool
    results: list[Result]

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [result for result in self.results if isinstance(result, kind)]

    def data(self) -> dict[str, Any]:
        rows, shares, checks = self.of_kind(Row), self.of_kind(Share), self.of_kind(Check)
        return {
            "level": self.level,
            "held": self.held,
            "rows": [asdict(r) | {"ratio": r.ratio, "share": r.share, "met": r.met} for r in rows],
            "decode_limits": [asdict(s) | {"share": s.share, "met": s.met} for s in shares],
            "checks": [asdict(check) | {"met": check.met} for check in checks],
            "zoo": [
                asdict(it) | {"ratio": it.ratio, "met": it.met}
                for it in self.results
                if isinstance(it, Model | Narrow | Mean)
            ],
        }

    def text(self, cpu: str) -> str:
        level = f"held to {self.level}" if self.held else f"at its best level, {self.level}"
        tables = (
            table(
                header.split(" | "),
                [result.cells() for result in self.results if isinstance(result, kind)],
            )
            for kind, header in HEADERS.items()
        )
        return f"\n## {cpu}, {level}\n" + "".join(tables)


def write(machine: dict[str, Any], sections: list[Section]) -> str:
    """Writes results.json and results.md, and gives the text of the latter."""
    data = machine | {"levels": [section.data() for section in sections]}
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    text = f"{machine['threads']} threads; {versions}.\n"
    text += "".join(section.text(machine["cpu"]) for section in sections)
    pathlib.Path("results.json").write_text(json.dumps(data, indent=2) + "\n")
    pathlib.Path("results.md").write_text(text)
    return text
