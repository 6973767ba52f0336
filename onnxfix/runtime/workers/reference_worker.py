"""Runs models on the CPU, in onnxruntime or in ONNX's own reference implementation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnxruntime as ort
from channel import serve  # type: ignore[import-not-found]


class ReferenceWorker:
    session: Any = None

    def probe(self) -> dict[str, Any]:
        return {"version": ort.__version__, "providers": ort.get_available_providers()}

    def open(self, path: str, threads: int) -> list[str]:
        self.release()
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        # The optimisers would run a different graph from the one under test.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In file order, a tensor is freed once it has been measured, and not at the end of the run.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # It would share a buffer between axes named "?", whatever their sizes.
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = ort.InferenceSession(
            path, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        return [output.name for output in self.session.get_outputs()]

    def open_evaluator(self, path: str, threads: int) -> list[str]:
        import onnx
        from onnx.reference import ReferenceEvaluator
        from onnx.reference.op_run import OpRun

        class Erfc(OpRun):
            op_domain = ""

            def _run(self, x: Any) -> tuple[Any]:
                return (np.vectorize(math.erfc, otypes=[float])(x).astype(x.dtype),)

        self.release()
        self.session = ReferenceEvaluator(onnx.load(path, "protobuf"), new_ops=[Erfc])
        return list(self.session.output_names)

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            return list(self.session.run(None, feeds))

    def release(self) -> None:
        self.session = None


if __name__ == "__main__":
    serve(ReferenceWorker())
