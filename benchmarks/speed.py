"""Times whole onnxfix processes beside their peers, and prints the table in docs/performance.md.

    pip install onnxslim psutil
    python benchmarks/export_models.py MODELS minilm-xenova piper swin
    python benchmarks/speed.py MODELS [--only SECTION...]

The 5 GB rows need 15 GB of free space in TMPDIR.
"""

import argparse
import compileall
import importlib.util
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper

Command = list[str | Path]
SCRIPTS = Path(sys.executable).parent
ONNXFIX: Command = [SCRIPTS / "onnxfix"]
QUICK: Command = ["--verify", "none", "--target", "11"]
LOAD = "import sys, onnx_ir as ir; model = ir.load(sys.argv[1])"


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    cores: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def run_once(command: Command) -> Cost:
    """Memory is the peak over the whole process tree, workers included."""
    start, busy_before = time.perf_counter(), _busy_seconds()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        try:
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in tree))
        except psutil.Error:
            continue
        time.sleep(0.02)
    seconds = time.perf_counter() - start
    if process.returncode not in (0, 1) or (process.returncode and "check" not in command):
        raise SystemExit(f"exit status {process.returncode} from {' '.join(map(str, command))}")
    return Cost(seconds, peak / 1e6, (_busy_seconds() - busy_before) / seconds)


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.system


def measure(*commands: Command, repeats: int = 9) -> list[Cost]:
    """Medians, with the commands interleaved so that a noisy moment hits them alike."""
    rounds = [[run_once(command) for command in commands] for _ in range(repeats)]
    return [
        Cost(*(statistics.median(getattr(c, f) for c in costs) for f in Cost.__annotations__))
        for costs in zip(*rounds, strict=True)
    ]


def row(work: str, ours: Cost, peer: str, theirs: Cost, target: str) -> str:
    return (
        f"| {work} | {ours} | {peer}: {theirs} | {ours.seconds / theirs.seconds:.2f} | {target} |"
    )


def rewriting(models: Path, work: Path) -> Iterator[str]:
    out = work / "out.onnx"
    for name, title, target in (("minilm-xenova", "MiniLM", 0.7), ("piper", "piper", 0.4)):
        model = models / f"{name}.onnx"
        peers: dict[str, Command] = {
            "onnxslim": [SCRIPTS / "onnxslim", model, out],
            "onnxsim": [SCRIPTS / "onnxsim", model, out, "--target-opset", "17"],
            "Polygraphy sanitize": [SCRIPTS / "polygraphy", "surgeon", "sanitize", model],
            "load and save": [
                sys.executable,
                "-c",
                f"{LOAD}; ir.save(model, sys.argv[2])",
                model,
                out,
            ],
        }
        peers["Polygraphy sanitize"] += ["--fold-constants", "-o", out]
        apply = [*ONNXFIX, "apply", model, "-o", out]
        ours, *costs = measure([*apply, *QUICK], *peers.values())
        for peer, cost in zip(peers, costs, strict=True):
            goal = f"{target}, less memory" if peer == "onnxslim" else ""
            yield row(f"`apply --verify none`, {title}", ours, peer, cost, goal)
        if name == "minilm-xenova":
            verified, onnxsim = measure(apply, peers["onnxsim"])
            yield row("`apply` through the build, MiniLM", verified, "onnxsim", onnxsim, "1")


def freezing(models: Path, work: Path) -> Iterator[str]:
    model, outputs = models / "swin-torchscript.onnx", (work / "ours.onnx", work / "theirs.onnx")
    freeze = [*ONNXFIX, "apply", model, "-o", outputs[0], "--freeze", "--dim", "batch=1"]
    simplify = [SCRIPTS / "onnxsim", model, outputs[1], "--overwrite-input-shape", "1,3,224,224"]
    *ours, theirs = measure(freeze, [*freeze, *QUICK], simplify, repeats=3)
    own, peer = (len(onnx.load(path).graph.node) for path in outputs)
    for cost, how, goal in zip(
        ours, ("through the build", "`--verify none`"), ("", "1, no more nodes"), strict=True
    ):
        title = f"`--freeze` {how}, Swin-T, to {own} nodes"
        yield row(title, cost, f"onnxsim, to {peer} nodes", theirs, goal)


def starting(models: Path, work: Path) -> Iterator[str]:
    model = models / "minilm-xenova.onnx"
    check, load = measure(
        [*ONNXFIX, "check", model], [sys.executable, "-c", LOAD, model], repeats=21
    )
    yield row("`check`, MiniLM", check, "load", load, "1.2")
    importing: Command = [sys.executable, "-c", "import onnx"]
    onnx_cost, *costs = measure(importing, [*ONNXFIX, "--help"], [*ONNXFIX, "rules"], repeats=5)
    for title, cost in zip(("`--help`", "`rules`"), costs, strict=True):
        yield row(title, cost, "`import onnx`", onnx_cost, "0.25")


def scaling(models: Path, work: Path) -> Iterator[str]:
    commands = []
    for count in (50_000, 5_000):
        onnx.save(norm_chain(count // 10), path := work / f"{count}.onnx")
        commands.append([*ONNXFIX, "apply", path, "-o", work / "out.onnx", *QUICK])
    large, small = measure(*commands, repeats=1)
    yield row("50,000 shuffled nodes", large, "5,000", small, "12")


def many(models: Path, work: Path) -> Iterator[str]:
    (folder := work / "many").mkdir()
    for number in range(200):
        onnx.save(norm_chain(2), folder / f"{number}.onnx")
    apply = [*ONNXFIX, "apply", folder, "--output-dir", work / "fixed"]
    two, one = measure([*apply, "-j", "2"], apply, repeats=1)
    title = f"200 small models, verified, `-j 2` ({two.cores:.1f} cores busy)"
    yield row(title, two, "`-j 1`", one, "both cores busy")


def huge(models: Path, work: Path) -> Iterator[str]:
    model = write_huge_model(work / "huge.onnx", layers=75, width=4096)
    copy: Command = ["cp", model.with_suffix(".data"), work / "copy"]
    (copying,) = measure(copy, repeats=1)
    (work / "copy").unlink()
    runs: list[tuple[str, Command, str]] = [
        ("rewritten", QUICK, "under 1 GB"),
        ("converted to FP16", [*QUICK, "--precision", "fp16"], "under 1 GB"),
        ("verified in onnxruntime", ["--verify", "reference"], "works"),
    ]
    for title, flags, target in runs:
        with tempfile.TemporaryDirectory(dir=work) as out:
            (cost,) = measure([*ONNXFIX, "apply", model, "--output-dir", out, *flags], repeats=1)
        yield row(f"5 GB of external weights, {title}", cost, "`cp`", copying, target)


def norm_block(x: str, y: str) -> list[onnx.NodeProto]:
    """Ten nodes: a decomposed LayerNorm and an activation."""
    steps = [
        ("ReduceMean", [x], "m"),
        ("Sub", [x, f"{y}m"], "d"),
        ("Mul", [f"{y}d", f"{y}d"], "q"),
        ("ReduceMean", [f"{y}q"], "v"),
        ("Add", [f"{y}v", "eps"], "e"),
        ("Sqrt", [f"{y}e"], "r"),
        ("Div", [f"{y}d", f"{y}r"], "n"),
        ("Mul", [f"{y}n", "scale"], "s"),
        ("Add", [f"{y}s", "scale"], "b"),
        ("Tanh", [f"{y}b"], ""),
    ]
    axes = {"ReduceMean": {"axes": [-1]}}
    return [helper.make_node(op, ins, [y + out], **axes.get(op, {})) for op, ins, out in steps]


def chain_model(nodes: list[onnx.NodeProto], output: str, width: int) -> onnx.ModelProto:
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["N", width]) for n in ("t0", output)
    )
    constants = {"eps": np.float32(1e-5), "scale": np.linspace(0.5, 1, width, dtype=np.float32)}
    weights = [
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    ]
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])


def norm_chain(blocks: int) -> onnx.ModelProto:
    nodes = [node for n in range(blocks) for node in norm_block(f"t{n}", f"t{n + 1}")]
    random.Random(0).shuffle(nodes)
    return chain_model(nodes, f"t{blocks}", width=8)


def write_huge_model(path: Path, layers: int, width: int) -> Path:
    # Close to the identity, so that 75 layers do not amplify float32's rounding.
    noise = np.random.default_rng(0).normal(0, 0.1 / width**0.5, (width, width))
    data = (np.eye(width) + noise).astype(np.float32).tobytes()
    nodes, weights = [], []
    with path.with_suffix(".data").open("wb") as file:
        for n in range(layers):
            weight = TensorProto(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": Path(file.name).name, "offset": file.tell(), "length": len(data)}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            file.write(data)
            weights.append(weight)
            nodes += [helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"p{n}"])]
            nodes += norm_block(f"p{n}", f"t{n + 1}")
    model = chain_model(nodes, f"t{layers}", width)
    model.graph.initializer.extend(weights)
    path.write_bytes(model.SerializeToString())
    return path


SECTIONS: list[Callable[[Path, Path], Iterator[str]]] = [
    rewriting,
    freezing,
    starting,
    scaling,
    many,
    huge,
]


def compile_onnxfix() -> None:
    """pip compiles the peers, and does not compile an editable install."""
    for package in ("onnxfix", "onnxfix_rules"):
        compileall.compile_dir(Path(importlib.util.find_spec(package).origin).parent, quiet=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", nargs="+", choices=[section.__name__ for section in SECTIONS])
    arguments = parser.parse_args()
    compile_onnxfix()
    print("| Work | onnxfix | Peer | Time ratio | Target |\n|---|---|---|---|---|")
    for section in SECTIONS:
        if not arguments.only or section.__name__ in arguments.only:
            with tempfile.TemporaryDirectory() as work:
                for line in section(arguments.models, Path(work)):
                    print(line, flush=True)


if __name__ == "__main__":
    main()
