"""Checks that ten times the graph costs at most 15 times the CPU time.

    python benchmarks/growth.py [CASE...]

It prints the figures in docs/performance.md, and exits with 1 if a case grows faster.
tests/test_growth.py checks what comes of the same graphs.
"""

import argparse
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

import onnx

import onnxfix
from onnxfix.rewrite.examples import parse_example

FACTOR = 10
MOST_GROWTH = 15
RUNS = 3

_CONSTANTS = """int64[1] c0 = {0}, int64[1] c1 = {1}, int64[1] c2 = {2}, int64[1] c4 = {4},
    int64[1] flat = {-1}, int8 zero = {0}, float one = {1}, float step = {0.05},
    float least = {-3.4028234e38}, float[4,4] w = {1,0,0,0, 0,1,0,0, 0,0,1,0, 0,0,0,1}"""
_X, _Y = "float[4,4] x", "float[4,4] y"


def graph(inputs: str, outputs: str, *parts: str) -> onnx.ModelProto:
    return parse_example(f"g ({inputs}) => ({outputs}) <{_CONSTANTS}> {{ {' '.join(parts)} }}")


def repeated(count: int, block: str) -> str:
    """In `block`, `#` is its number and `@` that of the block before. The first is 1."""
    numbers = range(1, count + 1)
    return " ".join(block.replace("#", str(n)).replace("@", str(n - 1)) for n in numbers)


def choice(result: str, condition: str, then: str, otherwise: str) -> str:
    return f"""{result} = If({condition}) <
        then_branch = then# () => (float[] p#) {{ p# = {then} }},
        else_branch = else# () => (float[] q#) {{ q# = {otherwise} }}>"""


def quantised_diamonds(count: int) -> onnx.ModelProto:
    start = "q = QuantizeLinear(x, step, zero) t0 = DequantizeLinear(q, step, zero)"
    block = "a# = Slice(t@, c0, c2) b# = Slice(t@, c2, c4) t# = Concat<axis = 0>(b#, a#)"
    return graph(_X, _Y, start, repeated(count, block), f"h = MatMul(t{count}, w) y = MatMul(h, w)")


def mask_products(count: int) -> onnx.ModelProto:
    block = "a# = Transpose(t@) t# = Mul(a#, t@) gap# = Mul(t#, least) s# = Add(s@, gap#)"
    start = "t0 = Cast<to = 1>(mask) s0 = MatMul(x, w)"
    return graph(
        f"{_X}, bool[4,4] mask", _Y, start, repeated(count, block), f"y = Softmax(s{count})"
    )


def masked_squares(count: int) -> onnx.ModelProto:
    block = "a# = Transpose(t@) t# = Mul(a#, t@)"
    start = "f = Cast<to = 1>(mask) t0 = Mul(f, least)"
    end = f"h = MatMul(x, w) s = Add(h, t{count}) y = Softmax(s)"
    return graph(f"{_X}, bool[4,4] mask", _Y, start, repeated(count, block), end)


def guarded_divisions(count: int) -> onnx.ModelProto:
    block = "d# = Add(d@, one) t# = Div(t@, d#)"
    start = "d0 = Abs(x) t0 = MatMul(x, w)"
    return graph(_X, _Y, start, repeated(count, block), f"y = MatMul(t{count}, w)")


def position_codes(count: int) -> onnx.ModelProto:
    block = "a# = Add(a@, one) s# = Sin(a#) t# = Add(t@, s#)"
    start = "a0 = Abs(x) t0 = MatMul(x, w)"
    return graph(_X, _Y, start, repeated(count, block), f"y = MatMul(t{count}, w)")


def attention_layers(count: int) -> onnx.ModelProto:
    block = """m# = Identity(m@) h# = MatMul(t@, w) s# = Add(h#, m#) t# = Softmax(s#)"""
    inputs = "float[4,4] t0, float[4,4] m0"
    return graph(inputs, _Y, repeated(count, block), f"y = MatMul(t{count}, w)")


def running_offsets(count: int) -> onnx.ModelProto:
    block = "at# = Add(at@, c1) a# = Slice(x, c0, at#) b# = ReduceSum(a#) t# = Add(t@, b#)"
    inputs = "float[N,4] x, int64[1] at0, float[4,4] t0"
    return graph(inputs, _Y, repeated(count, block), f"y = Neg(t{count})")


def integer_remainders(count: int) -> onnx.ModelProto:
    block = "a# = Mul(t@, t@) t# = Mod(a#, k)"
    return graph("int64[4] t0, int64 k", "int64[4] y", repeated(count, block), f"y = Neg(t{count})")


def chained_ifs(count: int) -> onnx.ModelProto:
    """The difference in rank ends at the reduction. The Neg reads the If too, and comes first."""
    block = f"""{choice("u#", "flag", "Reshape(t@, flat)", "Neg(t@)")}
        a# = ReduceMax<keepdims = 0>(u#) n# = Neg(a#) b# = ReduceMin<keepdims = 0>(u#)
        c_# = Add(n#, b#) d# = Tanh(c_#) t# = Add(x, d#)"""
    start, end = "t0 = Neg(x)", f"y = Neg(t{count})"
    return graph(f"{_X}, bool flag", _Y, start, repeated(count, block), end)


def parallel_ifs(count: int) -> onnx.ModelProto:
    """All the Ifs come first, and then all their readers."""
    ifs = repeated(count, choice("u#", "flag", "Reshape(x, flat)", "Neg(x)"))
    readers = repeated(count, "a# = ReduceMax<keepdims = 0>(u#) t# = Add(t@, a#)")
    return graph(f"{_X}, bool flag", _Y, "t0 = Neg(x)", ifs, readers, f"y = Neg(t{count})")


def dependent_ifs(count: int) -> onnx.ModelProto:
    """Each If's ranks or condition are known only once the If before it has gone."""
    block = f"""s# = Shape(t@) n# = Gather(s#, c0) is# = Equal(n#, c1)
        {choice("u#", "is#", "Squeeze(t@, c0)", "Neg(t@)")}
        v# = Transpose<perm = [0, 1]>(u#) z# = Shape(v#) m# = Gather(z#, c1) no# = Equal(m#, c1)
        t# = If(no#) <then_branch = yes# () => (float[] a#) {{ a# = Squeeze(v#, c1) }},
            else_branch = not# () => (float[] b#) {{ b# = Identity(v#) }}>"""
    return graph("float[N,4] t0", "float[N,4] y", repeated(count, block), f"y = Neg(t{count})")


def guarded_squeezes(count: int) -> onnx.ModelProto:
    squeezes = repeated(count, "a# = Squeeze(x, c1) t# = Add(t@, a#)")
    nodes = f"""s = Shape(x) n = Gather(s, c1) is_one = Equal(n, c1) y = If(is_one) <
        then_branch = a () => (float[4] p) {{ {squeezes} p = Neg(t{count}) }},
        else_branch = b () => (float[4] q) {{ q = ReduceSum<keepdims = 0>(x, c1) }}>"""
    return graph("float[4,N] x, float[4] t0", "float[4] y", nodes)


@dataclass(frozen=True)
class Case:
    model: Callable[[int], onnx.ModelProto]
    blocks: int = 100
    target: str = "rtx"
    precision: str | None = None

    def apply(self, model: onnx.ModelProto) -> onnxfix.Result:
        return onnxfix.apply(model, target=self.target, precision=self.precision, verify="none")


_FP16 = (
    quantised_diamonds,
    mask_products,
    masked_squares,
    guarded_divisions,
    position_codes,
    attention_layers,
)
_CASES = (
    *(Case(model, precision="fp16") for model in _FP16),
    Case(running_offsets),
    Case(integer_remainders, 50, target="8.5"),
    Case(chained_ifs, 90),
    Case(parallel_ifs, 90),
    Case(dependent_ifs, 40, target="10.8"),
    Case(guarded_squeezes),
)
CASES = {case.model.__name__.replace("_", "-"): case for case in _CASES}


def cpu_seconds(case: Case, blocks: int, repeats: int) -> float:
    """The mean of `repeats`, so that both sizes are exposed to other jobs for as long."""
    model, seconds = case.model(blocks), 0.0
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        result = case.apply(model)
        seconds += time.process_time() - start
        if not result.ok:
            raise SystemExit(f"{case.model.__name__}({blocks}) was not fixed: {result}")
    return seconds / repeats


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    print(f"| Case | Blocks | CPU time | With {FACTOR} times the blocks | Ratio |\n{'|---' * 5}|")
    gc.set_threshold(200_000)  # as the command line does
    ratios = []
    for name in names or CASES:
        case = CASES[name]
        sizes = (case.blocks, FACTOR), (FACTOR * case.blocks, 1)
        runs = [[cpu_seconds(case, *size) for size in sizes] for _ in range(RUNS)]
        small, large = map(min, zip(*runs, strict=True))
        ratios.append(large / small)
        row = f"| `{name}` | {case.blocks} | {small:.2f} s | {large:.2f} s | {ratios[-1]:.1f} |"
        print(row, flush=True)
    return int(max(ratios) > MOST_GROWTH)


if __name__ == "__main__":
    raise SystemExit(main())
