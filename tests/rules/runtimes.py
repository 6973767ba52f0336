"""onnxruntime and onnx.reference in a process of their own, because odd sizes crash them."""

import ctypes
import functools
import multiprocessing
import signal
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import onnx
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator

from tests.support import assert_same

Feeds = dict[str, np.ndarray]
_SECONDS_A_RUN = 20
_M_PERTURB = -6  # glibc's option that fills new memory


class Failed(Exception):
    """The model raised, hung or crashed on these inputs."""


class Runtimes:
    def __init__(self) -> None:
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(
            ["onnx.reference.ops", "onnxruntime", "onnxfix.api.applying"]
        )
        self._pool = ProcessPoolExecutor(1, self._processes)

    def run(self, model: bytes, feeds: Feeds, fill: int = 1) -> list:
        """The outputs, with sequences flattened. `fill` decides what uninitialised memory holds."""
        try:
            return self._pool.submit(_run, model, feeds, fill).result()
        except BrokenProcessPool:
            self._pool = ProcessPoolExecutor(1, self._processes)
            raise Failed("the process died") from None

    def close(self) -> None:
        self._pool.shutdown()


def assert_close(expected: list, actual: list, share: float = 1) -> None:
    """Within `share` of the usual tolerance.

    Rounding goes by the size of the inputs, which is 1, however small a result happens to be.
    """
    for want, got in zip(expected, actual, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (got.shape, want.shape)
        one, tolerance = np.ones(1, want.dtype), 1e-2 if want.dtype == np.float16 else 1e-4
        assert_same([np.append(want, one)], [np.append(got, one)], share * tolerance)


def _run(model: bytes, feeds: Feeds, fill: int) -> list:
    runner = _session(model) or _evaluator(model)
    signal.alarm(_SECONDS_A_RUN)
    _fill_new_memory(fill)
    try:
        with warnings.catch_warnings(action="ignore"):
            outputs = runner.run(None, feeds)
    except Exception as error:
        raise Failed(f"{type(error).__name__}: {error}") from None
    finally:
        _fill_new_memory(0)
        signal.alarm(0)
    return [np.asarray(x) for each in outputs for x in (each if type(each) is list else [each])]


@functools.lru_cache(4)
def _session(model: bytes) -> ort.InferenceSession | None:
    """None where onnxruntime lacks an operator or the opset."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.enable_mem_reuse = False  # it would take any two axes named "?" for equal
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception:
        return None


@functools.lru_cache(4)
def _evaluator(model: bytes) -> ReferenceEvaluator:
    try:
        return ReferenceEvaluator(onnx.load_from_string(model))
    except Exception as error:
        raise Failed(f"{type(error).__name__}: {error}") from None


def _fill_new_memory(byte: int) -> None:
    if mallopt := getattr(_C_LIBRARY, "mallopt", None):
        mallopt(_M_PERTURB, byte)


_C_LIBRARY = ctypes.CDLL(None)
