"""Runs one variant of one model. All four are judged by onnxfix's verifier."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

VARIANTS = ("original", "onnxsim", "fp32", "fp16")
_LOG_KEPT = 3000


def measure(model: Path, variant: str, flags: list[str], limit: float) -> dict[str, Any]:
    """onnxfix's JSON report with the `seconds` that it took, or an `error` alone."""
    started = time.monotonic()
    if (sample := model.with_suffix(".npz")).exists():
        flags = [*flags, f"--inputs={sample}"]
    with tempfile.TemporaryDirectory(prefix="scoreboard-") as folder:
        result, report = Path(folder) / "result.onnx", Path(folder) / "report.json"
        words = {
            "original": ["verify", model, model],
            "onnxsim": ["verify", model, result],
            "fp32": ["apply", model, "-o", result],
            "fp16": ["apply", model, "-o", result, "--precision=fp16"],
        }[variant]
        try:
            if variant == "onnxsim":
                run([sys.executable, "-m", "onnxsim", model, result], limit, result)
            command = [sys.executable, "-m", "onnxfix", *words, *flags]
            log = run([*command, "--no-config", f"--report={report}"], limit, report)
            found = json.loads(report.read_text())["results"][0] | {"log": log}
        except Failed as failure:
            found = {"error": str(failure)}
        if result.exists():
            found["size"] = result.stat().st_size / model.stat().st_size
    return found | {"seconds": time.monotonic() - started}


class Failed(Exception):
    pass


def run(command: list[Any], limit: float, result: Path) -> str:
    """The command's output. It has failed if it does not write `result`."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            ending = f"exit status {process.wait(limit)}"
        except subprocess.TimeoutExpired:
            process.terminate()  # so that onnxfix stops its workers
            ending = f"no answer in {limit:g} s"
        log.seek(0)
        if not result.exists():
            raise Failed(f"{ending}: {log.read()[-_LOG_KEPT:]}")
        return log.read()
