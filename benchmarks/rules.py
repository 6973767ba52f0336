"""Engine error and time before and after each numerical rule. Needs a GPU.

python benchmarks/rules.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxfix
from onnxfix.graph.io.load import load
from onnxfix.graph.io.save import save
from onnxfix.rewrite.examples import parse_example
from onnxfix.runtime.inputs.profile import profile_of_samples
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.simulation.rounding import widen
from onnxfix.runtime.tensorrt.client import TensorRT, open_tensorrt
from onnxfix.runtime.tensorrt.plan import plan_build
from onnxfix.settings import Settings
from onnxfix.verification.compare import difference

LAYER_NORM = """
    m = ReduceMean<axes=[AXIS]>(x) d = Sub(x, m) q = Mul(d, d) v = ReduceMean<axes=[AXIS]>(q)
    e = Add(v, eps) r = Sqrt(e) n = Div(d, r) h = Mul(n, g) y = Add(h, g)"""
RMS_NORM = """
    q = Mul(x, x) v = ReduceMean<axes=[-1]>(q) e = Add(v, eps) r = Sqrt(e) n = Div(x, r)
    y = Mul(n, g)"""
CONV = "Conv<pads=[1,1,1,1]>"
TOKENS, IMAGES = (64, 512, 768), (16, 64, 128, 128)

# Title, rule, body, input shape, size of the activations.
CASES = [
    ("LayerNorm", "fuse-layer-norm", LAYER_NORM.replace("AXIS", "-1"), TOKENS, 400),
    ("LayerNorm over channels", "fuse-layer-norm", LAYER_NORM.replace("AXIS", "1"), IMAGES, 400),
    (
        "the same between two Convs",
        "fuse-layer-norm",
        f"c = {CONV}(x, w)"
        + LAYER_NORM.replace("AXIS", "1").replace("(x", "(c").replace("y =", "z =")
        + f" y = {CONV}(z, w)",
        IMAGES,
        400,
    ),
    ("RMSNorm", "fuse-rms-norm", RMS_NORM, TOKENS, 400),
    ("RMSNorm", "fp32-statistics", RMS_NORM, TOKENS, 400),
    ("Elu", "safe-elu", "y = Elu(x)", IMAGES, 1e-4),
    ("Conv, Elu, Conv", "safe-elu", f"c = {CONV}(x, w) e = Elu(c) y = {CONV}(e, w)", IMAGES, 1e-4),
]


def make_model(body: str, shape: tuple[int, ...]) -> onnx.ModelProto:
    declared = f"float16[{','.join(map(str, shape))}]"
    model = parse_example(f"g ({declared} x) => ({declared} y) {{ {body} }}")
    rng = np.random.default_rng(0)
    scale_shape = (shape[1], 1, 1) if shape == IMAGES else shape[-1:]
    weights = {
        "eps": np.array(1e-5),
        "g": rng.uniform(0.5, 1.5, scale_shape),
        "w": rng.normal(0, 1 / 24, (64, 64, 3, 3)),
    }
    used = {name for node in model.graph.node for name in node.input}
    for name in used & set(weights):
        tensor = onnx.numpy_helper.from_array(weights[name].astype(np.float16), name)
        model.graph.initializer.append(tensor)
    return model


def measure(builder: TensorRT, path: Path, feeds: Tensors) -> tuple[np.ndarray, float]:
    file = ModelFile(path, load(path))
    builder.build(file, plan_build(file.model, profile_of_samples([feeds]), tf32=False))
    return builder.run(feeds)["y"], builder.milliseconds(feeds, seconds=0.3)


def in_fp32(path: Path) -> Path:
    model = load(path)
    widen(model)
    save(model, wide := path.with_suffix(".fp32.onnx"))
    return wide


def main() -> None:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder, open_tensorrt(Settings()) as builder:
        found = builder.installation
        if found.cannot_run:
            raise SystemExit(found.cannot_run)
        print(f"{found} on {found.gpu}\n")
        print(
            "| Graph | Rule | FP16 error | FP16 time, ms | FP32 time, ms |\n|---|---|---|---|---|"
        )
        before, after = Path(folder, "before.onnx"), Path(folder, "after.onnx")
        for title, rule, body, shape, size in CASES:
            onnx.save(make_model(body, shape), before)
            onnxfix.apply(before, after, select=[rule], target="rtx", verify="none")
            x = (np.random.default_rng(1).standard_normal(shape, np.float32) * size).astype("e")
            wide = {"x": x.astype(np.float32)}
            session = onnxruntime.InferenceSession(in_fp32(before), None, ["CPUExecutionProvider"])
            (expected,) = session.run(None, wide)
            half = [measure(builder, path, {"x": x}) for path in (before, after)]
            full = [measure(builder, in_fp32(path), wide) for path in (before, after)]
            errors = " → ".join(f"{difference('y', expected, y).error:.2g}" for y, _ in half)
            times = [" → ".join(f"{ms:.3f}" for _, ms in runs) for runs in (half, full)]
            print(f"| {title} | `{rule}` | {errors} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
