"""Measure `apply --precision fp16`. The tables in docs/precision.md come from here.

Usage:
    python benchmarks/precision.py accuracy FOLDER NAME...
    python benchmarks/precision.py tasks FOLDER
    python benchmarks/precision.py cost FOLDER NAME... --autocast-python PYTHON
    python benchmarks/precision.py engines FOLDER NAME:BATCH...

FOLDER is what export_models.py wrote, and NAME a file in it without `.onnx`. `cost` leaves
NAME.autocast.onnx there, and `engines`, which needs a GPU, times every NAME.*.onnx that it finds.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

import onnxfix
from onnxfix.graph import walk
from onnxfix.graph.io.load import load
from onnxfix.graph.io.save import save
from onnxfix.precision.operators import data_inputs, has_narrow_form
from onnxfix.precision.plan import Plan
from onnxfix.precision.retyping import retype
from onnxfix.precision.scaling import Shifts
from onnxfix.runtime.inputs.profile import profile_of_samples
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import open_runtime
from onnxfix.runtime.tensorrt.client import open_tensorrt
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.runtime.tensorrt.plan import plan_build
from onnxfix.settings import Settings
from onnxfix.targets import parse_target
from onnxfix.verification.audit import Audit
from onnxfix.verification.compare import differences, worst

TARGET = "rtx"
RUNS = 3
LEAST_SCORE = 0.5


def samples_of(folder: Path, name: str, split: str) -> Path:
    return folder / f"{name.removesuffix('-torchscript').removesuffix('-dynamo')}-{split}"


def accuracy(folder: Path, names: list[str]) -> Iterator[str]:
    """The simulated error on unseen inputs, after conversion with and without samples."""
    yield "| Model | Error with `--inputs` | Error without | Size | Proved, sampled, assumed |"
    for name in names:
        source, errors, sizes, reports = folder / f"{name}.onnx", [], [], []
        for inputs in ([samples_of(folder, name, "calibration")], []):
            with tempfile.TemporaryDirectory() as scratch:
                output = Path(scratch) / "fp16.onnx"
                options = {"target": TARGET, "verify": "reference"}
                result = onnxfix.apply(source, output, precision="fp16", inputs=inputs, **options)
                unseen = samples_of(folder, name, "unseen")
                checked = onnxfix.verify(source, output, inputs=unseen, **options).verification
                errors.append(f"{checked.steps[0].error:.4f}{' (fails)' * bool(checked.failure)}")
                for note in checked.notes:
                    print(f"{name}: {note}", file=sys.stderr)
                sizes.append(output.stat().st_size / source.stat().st_size)
                reports.append(result.precision.ranges)
        counts = ", ".join(
            str(len(getattr(reports[0], k))) for k in ("proved", "sampled", "assumed")
        )
        yield f"| {name} | {errors[0]} | {errors[1]} | {max(sizes):.2f} | {counts} |"


def tasks(folder: Path) -> Iterator[str]:
    """DETR on photographs, and flan-t5 calibrated on a long sentence and a short, padded one."""
    detr, t5 = "detr-torchscript", "flan-t5-torchscript"
    texts = np.load(samples_of(folder, t5, "calibration") / "0.npz")
    photographs = samples_of(folder, detr, "calibration")
    conversions = [
        (detr, "two photographs", [photographs]),
        (detr, "none", []),
        (t5, "two sentences", [{name: texts[name][-2:] for name in texts}]),
        (t5, "none", []),
    ]
    yield "| Model | `--inputs` | Size | Nodes promoted | Error on unseen inputs | Detections |"
    for name, described, inputs in conversions:
        source, options = folder / f"{name}.onnx", {"target": TARGET, "verify": "reference"}
        with tempfile.TemporaryDirectory() as scratch:
            output, unseen = Path(scratch) / "fp16.onnx", samples_of(folder, name, "unseen")
            result = onnxfix.apply(source, output, precision="fp16", inputs=inputs, **options)
            step = onnxfix.verify(source, output, inputs=unseen, **options).verification.steps[0]
            found = same_detections(source, output, [photographs, unseen]) if name == detr else ""
            size = output.stat().st_size / source.stat().st_size
        promoted = sum(len(kept.nodes) for kept in result.precision.promoted)
        yield f"| {name} | {described} | {size:.2f} | {promoted} | {step.error:.4f} | {found} |"


def same_detections(source: Path, converted: Path, folders: list[Path]) -> str:
    """A detection is a query whose best class has a probability above LEAST_SCORE."""
    batches = [np.load(path) for folder in folders for path in sorted(folder.glob("*.npz"))]
    feeds = {"pixel_values": np.concatenate([batch["pixel_values"] for batch in batches])}
    (labels, boxes), (new_labels, new_boxes) = (
        (labels_of(logits), boxes)
        for logits, boxes in (exact(source, feeds), simulated(converted, feeds)[0])
    )
    is_found = labels >= 0
    height, width = feeds["pixel_values"].shape[2:]
    moved = (np.abs(boxes - new_boxes) * [width, height, width, height])[is_found].max()
    same, extra = (labels == new_labels)[is_found].sum(), (new_labels[~is_found] >= 0).sum()
    return f"{same} of {is_found.sum()} the same, {extra} new, boxes within {moved:.1f} pixels"


def labels_of(logits: np.ndarray) -> np.ndarray:
    """-1 for a query that detects nothing. The last class is "no object"."""
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    scores = (powers / powers.sum(-1, keepdims=True))[..., :-1]
    return np.where(scores.max(-1) > LEAST_SCORE, scores.argmax(-1), -1)


def cost(folder: Path, names: list[str], autocast_python: str) -> Iterator[str]:
    """Whole processes, each calibrated on one batch. onnxfix also verifies on the CPU."""
    yield "| Model | Tool | Time | Memory | Size |"
    for name in names:
        source, batch = folder / f"{name}.onnx", samples_of(folder, name, "calibration") / "0.npz"
        commands = {
            "autocast": f"{autocast_python} -m modelopt.onnx.autocast --onnx_path {source} "
            f"--low_precision_type fp16 --keep_io_types --calibration_data {batch} --output_path",
            "onnxfix": f"{sys.executable} -m onnxfix apply {source} --precision fp16 "
            f"--inputs {batch} --target {TARGET} --verify reference -o",
        }
        for tool, command in commands.items():
            output = folder / f"{name}.{tool}.onnx"
            runs = [measure([*command.split(), str(output)]) for _ in range(RUNS)]
            seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
            size = output.stat().st_size / source.stat().st_size
            yield f"| {name} | {tool} | {seconds:.1f} s | {megabytes:.0f} MB | {size:.2f} |"


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and the largest resident memory of the process and its children together."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, peak / 1e6


def resident_bytes(pid: int) -> int:
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident_bytes, map(int, children)))


def write_plain_fp16(source: Path, output: Path) -> None:
    """Every node that has an FP16 form, with no thought for range."""
    model, half = load(source), ir.DataType.FLOAT16
    nodes = (
        node for node in walk(model.graph) if has_narrow_form(node, half, parse_target(TARGET))
    )
    plan = Plan(half, {node: Shifts(dict.fromkeys(data_inputs(node), 0)) for node in nodes}, {})
    save(retype(model, plan, {})[0], output)


def unseen_batch(folder: Path) -> Tensors:
    """All texts, padded to the longest; of other inputs, the first batch."""
    batches = [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]
    if "input_ids" not in batches[0]:
        return batches[0]
    length = max(batch["input_ids"].shape[1] for batch in batches)
    return {
        name: np.concatenate(
            [np.pad(b[name], [(0, 0), (0, length - b[name].shape[1])]) for b in batches]
        )
        for name in batches[0]
    }


def simulated(path: Path, feeds: Tensors) -> tuple[list[np.ndarray], str]:
    """The outputs on the CPU, and the first damaged tensor."""
    with open_runtime(Settings(), parse_target(TARGET)) as runtime:
        subject, audit = ModelFile(path, load(path)), Audit()
        open_session = partial(runtime.session, subject)
        outputs = audit.record(open_session(edit=audit.instrument).run(feeds))
        ruined_tensors = audit.ruined_tensors(open_session, [feeds])
    results = [outputs[value.name] for value in subject.model.graph.outputs]
    return results, f"`{ruined_tensors[0].node}` {ruined_tensors[0].harm}" if ruined_tensors else ""


def exact(source: Path, feeds: Tensors) -> list[np.ndarray]:
    with open_runtime(Settings(), parse_target(TARGET)) as runtime:
        return list(runtime.session(ModelFile(source, load(source))).run(feeds).values())


def error(expected: list[np.ndarray], actual: list[np.ndarray]) -> str:
    heads = [got[: len(want)] for want, got in zip(expected, actual, strict=True)]
    found = worst(differences([dict(enumerate(expected))], [dict(enumerate(heads))]))
    return "NaN" if found.problem else f"{found.error:.4f}"


def engines(folder: Path, name: str, batch: int) -> Iterator[str]:
    """All variants are built first, and then timed in turns on one batch."""
    source = folder / f"{name}.onnx"
    write_plain_fp16(source, folder / f"{name}.plain.onnx")
    output = folder / f"{name}.onnxfix.onnx"
    onnxfix.apply(source, output, precision="fp16", target=TARGET, verify="none")
    paths = {"fp32": source} | {p.suffixes[0][1:]: p for p in sorted(folder.glob(f"{name}.*.onnx"))}
    small = unseen_batch(samples_of(folder, name, "unseen"))
    feeds = {key: np.resize(array, (batch, *array.shape[1:])) for key, array in small.items()}
    with ExitStack() as stack, ThreadPoolExecutor(2 * len(paths) + 1) as pool:
        workers = {v: stack.enter_context(open_tensorrt(Settings(timeout=300))) for v in paths}

        def build_and_run(variant: str) -> list[np.ndarray] | None:
            file = ModelFile(paths[variant], load(paths[variant]))
            plan = plan_build(file.model, profile_of_samples([feeds]), tf32=False)
            try:
                workers[variant].build(file, plan)
                outputs = workers[variant].run(feeds)
            except EngineFailure as failure:
                print(f"{variant}: {failure}", file=sys.stderr)
                return None
            return [outputs[value.name] for value in file.model.graph.outputs]

        expected = pool.submit(exact, source, small).result
        simulations = {v: pool.submit(simulated, path, small) for v, path in paths.items()}
        results = dict(zip(paths, pool.map(build_and_run, paths), strict=True))
        predictions = {variant: future.result() for variant, future in simulations.items()}
        built = [variant for variant in paths if results[variant] is not None]
        turns = [{v: workers[v].milliseconds(feeds, 0.2) for v in built} for _ in range(RUNS)]
        found = workers["fp32"].installation()
    shape = "x".join(map(str, next(iter(feeds.values())).shape))
    yield f"{name}, {shape}, {found} on {found.gpu}"
    yield "| Variant | Time | Engine error | Simulated error | First damaged tensor |"
    for variant in built:
        milliseconds = statistics.median(turn[variant] for turn in turns)
        outputs, ruined = predictions[variant]
        errors = f"{error(expected(), results[variant])} | {error(expected(), outputs)}"
        yield f"| {variant} | {milliseconds:.2f} ms | {errors} | {ruined} |"
    yield from (f"| {variant} | does not run | | | |" for variant in paths if variant not in built)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=("accuracy", "tasks", "cost", "engines"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--autocast-python", default=sys.executable, help="one that has ModelOpt")
    args = parser.parse_args()
    if (args.table == "tasks") == bool(args.names):
        parser.error("`tasks` takes no NAME, and the other tables need one")
    if args.table == "tasks":
        lines = tasks(args.folder)
    elif args.table == "accuracy":
        lines = accuracy(args.folder, args.names)
    elif args.table == "cost":
        lines = cost(args.folder, args.names, args.autocast_python)
    else:
        models = (name.split(":") for name in args.names)
        lines = (line for name, batch in models for line in engines(args.folder, name, int(batch)))
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
