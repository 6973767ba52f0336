"""Small models and awkward data for the tests of indexing, selection and reduction rules."""

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

from tests.support import assert_same, at_opset, fired, lacks_int64, rewrite, run, run_engine

seeds = st.integers(0, 2**31).map(np.random.default_rng)


def shapes(min_rank=1, max_rank=3, smallest=1, largest=4):
    return st.lists(st.integers(smallest, largest), min_size=min_rank, max_size=max_rank).map(tuple)


def axis_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


def few_values(rng, shape, dtype, special=()):
    """Plenty of ties, zeros and negatives, and integers that a float cannot tell apart."""
    large = {"int64": [2**40, 2**40 + 1], "int32": [2**24, 2**24 + 1]}.get(dtype, [])
    extra = list(special) if dtype.startswith("float") else large
    return np.asarray(rng.choice(np.array([-2, -1, 0, 0, 1, 3, *extra]), shape)).astype(dtype)


def model_of(opset, body, feeds, outputs=("y",), constants=None, dynamic=False):
    """Inputs are declared from `feeds`. `dynamic` names their dimensions after their sizes."""
    model = at_opset(opset, f"g () => () {{ {body} }}")
    for name, array in feeds.items():
        shape = [f"n{size}" if dynamic else size for size in array.shape]
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
    for name, array in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for value, array in zip(model.graph.output, run(model, feeds), strict=True):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [None] * array.ndim))
    return model


def advice(model, rule, target="rtx"):
    """Why `rule` declined."""
    result = rewrite(model, target)
    assert rule not in fired(result)
    (found,) = (finding for finding in result.findings if finding.rule == rule)
    return found.advice


def assert_engine_matches(model, feeds, tolerance=1e-4):
    wide = (data for data in feeds.values() if data.dtype == np.int64)
    if lacks_int64() and any((data != data.astype(np.int32)).any() for data in wide):
        pytest.skip("its inputs need INT64, which TensorRT 8 lacks")
    assert_same(run(model, feeds), run_engine(rewrite(model).proto, feeds), tolerance)
