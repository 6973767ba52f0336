"""Builds and runs engines with whichever TensorRT this interpreter has, from 8.5 on."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from channel import serve  # type: ignore[import-not-found]
from configuring import configure, inputs_of, network_flags  # type: ignore[import-not-found]
from describing import describe_engine, describe_network  # type: ignore[import-not-found]
from distributions import package_version  # type: ignore[import-not-found]

_NO_CUDA_CONTEXT = 201
_MEMORY = re.compile(r"Total Activation Memory: (\d+) bytes")


class TensorRTWorker:
    trt: Any = None
    is_rtx = False
    driver: Any = None
    logger: Any = None
    builder: Any = None
    timing_cache: Any = None
    network: Any = None
    serialized: Any = None
    runtime: Any = None
    runner: Any = None
    run_failed = False
    kernels = b""
    """The fallback kernels that TensorRT-RTX has compiled for this model's engines. Specialised
    ones are not kept, since some are wrong only in the company of others."""
    kernel_cache: Any = None
    is_specialised = True

    def versions(self) -> dict[str, str | None]:
        return {name: package_version(name) for name in ("tensorrt", "tensorrt_rtx")}

    def probe(self, prefer_rtx: bool) -> dict[str, Any]:
        """Choose and import a TensorRT. The classic one needs a GPU even to parse."""
        self.driver, gpu = _open_driver()
        has_rtx, has_classic = map(importlib.util.find_spec, ("tensorrt_rtx", "tensorrt"))
        if not has_rtx and not has_classic:
            raise RuntimeError("neither tensorrt-rtx nor tensorrt is installed")
        is_rtx = self.is_rtx = bool(has_rtx and (prefer_rtx or not has_classic or not gpu))
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if is_rtx else "0"
        _expose_cuda_runtime()
        self.trt = importlib.import_module("tensorrt_rtx" if is_rtx else "tensorrt")
        self.logger = _recording_logger(self.trt)
        if not is_rtx and gpu:
            self.trt.init_libnvinfer_plugins(self.logger, "")
        has_choice = bool(has_rtx and has_classic and gpu)
        return {
            "rtx": is_rtx,
            "version": self.trt.__version__,
            "gpu": gpu,
            "has_choice": has_choice,
        }

    def load_plugins(self, path: str) -> dict[str, Any]:
        """Load a library for good. Returns its operators, and whether it needed the registry."""
        registry = self.trt.get_plugin_registry()
        before = _creators(registry)
        library = ctypes.CDLL(path)
        # Most libraries register their plugins as they load. From 8.6 on, one may wait to be asked.
        dynamic = _creators(registry) == before and hasattr(library, "setLoggerFinder")
        if dynamic and hasattr(registry, "load_library") and not registry.load_library(path):
            raise RuntimeError("; ".join(self.logger.errors[-1:]) or "TensorRT refuses it")
        added = {name for name, _, _ in _creators(registry) - before}
        return {"operators": sorted(added), "dynamic": dynamic}

    def try_gpu(self) -> None:
        """Raises if this TensorRT cannot run even a one-layer engine on this card."""
        _check_polygraphy(self.is_rtx)
        builder = self._builder()
        network = builder.create_network(network_flags(self.trt, False))
        x = network.add_input("x", self.trt.float32, (4,))
        network.mark_output(network.add_activation(x, self.trt.ActivationType.RELU).get_output(0))
        self.serialized = builder.build_serialized_network(network, builder.create_builder_config())
        try:
            self.run({"x": np.ones(4, np.float32)})
        finally:
            self.release()

    def build(self, path: str, plan: dict[str, Any]) -> dict[str, Any]:
        reply = self.parse(path, plan["typed"])
        return self.build_parsed(plan) if reply["parsed"] else reply

    def parse(self, path: str, typed: bool) -> dict[str, Any]:
        """The network is kept as far as the parser got."""
        self._drop_engine()
        builder = self._builder()
        network = builder.create_network(network_flags(self.trt, typed))
        parser = self.trt.OnnxParser(network, self.logger)
        parsed = parser.parse_from_file(path)
        self.network = (builder, network, parser)  # the parser owns the weights
        errors = [_describe(parser.get_error(i)) for i in range(parser.num_errors)]
        log = list(self.logger.errors)
        return {"parsed": parsed, "built": False, "parser_errors": errors, "log": log}

    def build_parsed(self, plan: dict[str, Any], detailed: bool = False) -> dict[str, Any]:
        """A `detailed` engine keeps what its inspector and the log say of each layer."""
        builder, network, _ = self.network
        shape_inputs = [tensor.name for tensor in inputs_of(network) if tensor.is_shape_tensor]
        config = self._config(plan)
        if detailed:
            config.profiling_verbosity = self.trt.ProfilingVerbosity.DETAILED
        self.serialized = builder.build_serialized_network(network, config)
        return {
            "built": self.serialized is not None,
            "parser_errors": [],
            "log": self.logger.errors,
            "shape_inputs": shape_inputs,
            "memory": self.logger.memory,
        }

    def run(self, feeds: dict[str, Any], specialised: bool = True) -> dict[str, Any]:
        """The last engine's outputs by name, in the engine's own order."""
        return {name: np.array(array) for name, array in self._infer(feeds, specialised).items()}

    def _infer(self, feeds: dict[str, Any], specialised: bool, fetch: bool = True) -> Any:
        try:
            if specialised != self.is_specialised:
                self._deactivate()
                self.is_specialised = specialised
            runner = self._activate()
            engine = runner.engine
            # TensorRT 8 binds INT64 as INT32, every release DOUBLE as FLOAT, and some drop
            # inputs that nothing reads.
            bound = {
                name: np.array(feeds[name], _numpy_type(self.trt, engine, name), order="C")
                for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
                if engine.get_tensor_mode(name) == self.trt.TensorIOMode.INPUT
            }
            return runner.infer(bound, check_inputs=False, copy_outputs_to_host=fetch)
        except Exception as error:
            self.run_failed = True
            raise RuntimeError("; ".join(self.logger.errors[-2:]) or str(error)) from None

    def milliseconds(self, feeds: dict[str, Any], seconds: float) -> float:
        """The median time of one execution, with the inputs already on the GPU."""
        self._infer(feeds, specialised=True, fetch=False)
        context, stream = self.runner.context, self.runner.stream
        timings: list[float] = []
        deadline, count = time.perf_counter() + seconds, 1
        while time.perf_counter() < deadline or len(timings) < 5:
            start = time.perf_counter()
            for _ in range(count):
                context.execute_async_v3(stream.ptr)
            stream.synchronize()
            timings.append((time.perf_counter() - start) * 1000 / count)
            count = min(int(20 / timings[-1]) + 1, 50)  # enough to hide the synchronisation
        return float(np.median(timings[1:]))

    def describe_network(self) -> dict[str, Any]:
        return describe_network(self.network[1])

    def describe_engine(self) -> dict[str, Any]:
        return describe_engine(self.trt, self._activate().engine)

    def logged_layers(self) -> str:
        return self.logger.layers

    def release(self) -> None:
        self._drop_engine()
        self.kernels = b""

    def is_spent(self) -> bool:
        """A CUDA error outlasts its model, and would be blamed on the next."""
        if self.run_failed or self.driver is None:
            return self.run_failed
        return self.driver.cuCtxSynchronize() not in (0, _NO_CUDA_CONTEXT)

    def _drop_engine(self) -> None:
        self._deactivate()
        self.serialized = self.network = None
        if self.logger is not None:
            self.logger.errors, self.logger.layers, self.logger.memory = [], "", 0

    def _deactivate(self) -> None:
        if self.runner is not None:
            if self.kernel_cache is not None and not self.is_specialised:
                self.kernels = bytes(self.kernel_cache[1].serialize() or b"")
            self.runner.deactivate()
        self.runner = self.kernel_cache = self.runtime = None

    def _builder(self) -> Any:
        # A classic builder loads its kernels when it is made, which takes seconds.
        if self.builder is None or self.is_rtx:
            self.builder = self.trt.Builder(self.logger)
        return self.builder

    def _config(self, plan: dict[str, Any]) -> Any:
        builder, network, _ = self.network
        config = configure(self.trt, builder, network, plan)
        if not self.is_rtx:  # which times no kernels
            if self.timing_cache is None:
                self.timing_cache = config.create_timing_cache(b"")
            config.set_timing_cache(self.timing_cache, False)
        return config

    def _activate(self) -> Any:
        if self.runner is None:
            from polygraphy.backend.trt import TrtRunner

            self.logger.errors = []
            self.runtime = self.trt.Runtime(self.logger)
            engine = self.serialized and self.runtime.deserialize_cuda_engine(self.serialized)
            if engine is None:
                raise RuntimeError("TensorRT could not load the engine")
            runner = TrtRunner(self._context(engine) if self.is_rtx else engine)
            runner.activate()
            self.runner = runner
        return self.runner

    def _context(self, engine: Any) -> Any:
        """TensorRT-RTX compiles kernels here, and the engines of a search share most of theirs."""
        config = engine.create_runtime_config()
        # The default changes from one set of kernels to the other at an unknown moment.
        strategies = self.trt.DynamicShapesKernelSpecializationStrategy
        strategy = strategies.EAGER if self.is_specialised else strategies.NONE
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        cache = config.create_runtime_cache()
        if self.kernels:
            cache.deserialize(self.kernels)
        config.set_runtime_cache(cache)
        self.kernel_cache = config, cache, engine  # each must outlive the context
        if (context := engine.create_execution_context(config)) is None:
            raise RuntimeError("TensorRT could not make a context for the engine")
        return context


def _recording_logger(trt: Any) -> Any:
    class Recorder(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.layers = ""
            self.memory = 0

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            elif "Layers:\nName: " in message[:64]:
                self.layers = message
            elif found := _MEMORY.match(message):
                self.memory = int(found[1])

    return Recorder()


def _creators(registry: Any) -> set[tuple[str, str, str]]:
    is_new = hasattr(registry, "all_creators")  # 10.0 and later
    creators = registry.all_creators if is_new else registry.plugin_creator_list
    return {(c.name, c.plugin_version, c.plugin_namespace) for c in creators}


def _check_polygraphy(is_rtx: bool) -> None:
    advice = f"run `{sys.executable} -m pip install --upgrade polygraphy`"
    if importlib.util.find_spec("polygraphy") is None:
        raise RuntimeError(f"running an engine needs Polygraphy 0.44 or later: {advice}")
    if is_rtx and importlib.util.find_spec("polygraphy.mod.trt_importer") is None:
        raise RuntimeError(f"this Polygraphy predates TensorRT-RTX; 0.53 runs it: {advice}")


def _describe(error: Any) -> dict[str, Any]:
    name = error.node_name() if hasattr(error, "node_name") else ""  # 10.0 and later
    return {"index": error.node(), "name": name, "text": error.desc()}


def _numpy_type(trt: Any, engine: Any, name: str) -> Any:
    # trt.nptype in 8.5 refers to np.bool, which numpy 1.24 removed.
    dtype = engine.get_tensor_dtype(name)
    return np.bool_ if dtype == trt.bool else trt.nptype(dtype)


def _open_driver() -> tuple[Any, str | None]:
    """The CUDA driver and the first GPU's name, or None twice."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None, None
    name = ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetName(name, len(name), 0):
        return None, None
    return driver, name.value.decode()


def _expose_cuda_runtime() -> None:
    """Polygraphy searches this variable for libcudart, and not the CUDA 13 wheel's folder."""
    variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    libraries = (file for entry in sys.path for file in Path(entry).glob("nvidia/cu13/**/*cudart*"))
    folders = [os.environ.get(variable, ""), *sorted({str(file.parent) for file in libraries})]
    os.environ[variable] = os.pathsep.join(filter(None, folders))


if __name__ == "__main__":
    serve(TensorRTWorker())
