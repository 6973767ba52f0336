"""Makes the files that are built and compared with. What the folder has is not made again."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from ..scoreboard.measuring import run
from .inputs import feeds_for, first_items
from .operators import CASES
from .subjects import FLOAT_RESNET, INT8_RESNET, PEER, RELEASE, Form, Subject

LAST_RELEASE = "9787694"
_LIMIT = 1800
_CALIBRATION = {"batch": 2, "sequence": 16, "past": 4, "samples": 16000}


@dataclass(frozen=True)
class Files:
    folder: Path
    target: str
    autocast_python: str

    def source(self, name: str) -> Path:
        if (path := self.folder / f"{name}.onnx").exists():
            return path
        if name in CASES:
            onnx.save(CASES[name].model(), path)
        elif name in (FLOAT_RESNET, INT8_RESNET):
            run([sys.executable, "-m", f"{__package__}.quantised", self.folder], _LIMIT, path)
        else:
            run([sys.executable, "-m", "benchmarks.scoreboard.export", name, path], _LIMIT, path)
        return path

    def path(self, subject: Subject, form: Form) -> Path:
        recipe = hashlib.sha256(repr((form.tool, form.flags, self.target)).encode()).hexdigest()
        return self.folder / "forms" / f"{form.model or subject.model}.{recipe[:8]}.onnx"

    def make(self, subject: Subject, form: Form) -> None:
        source, path = self.source(form.model or subject.model), self.path(subject, form)
        if path.exists():
            return
        if form.tool == PEER:
            self._by_peers(source, subject, path)
            return
        command = [sys.executable, "-P", "-m", "onnxfix", "apply", source, "-o", path, *form.flags]
        if form.tool == RELEASE:
            command[:0] = ["env", f"PYTHONPATH={self.release}:{os.environ.get('PYTHONPATH', '')}"]
        # Operators are compared below, at full size. Models need the search for their precision.
        level = "none" if subject.model in CASES else "reference"
        options = [f"--target={self.target}", f"--verify={level}", "--no-config"]
        run([*command, *options, f"--report={path.with_suffix('.json')}"], _LIMIT, path)

    def report(self, subject: Subject, form: Form) -> dict:
        return json.loads(self.path(subject, form).with_suffix(".json").read_text())["results"][0]

    def allows_tf32(self, subject: Subject, form: Form) -> bool:
        """An engine is built as the command that `apply` prints would build it."""
        return form.tool == PEER or "--noTF32" not in self.report(subject, form)["next_command"]

    def expected(self, subject: Subject, form: Form) -> Path:
        """The outputs in onnxruntime, for the first items of the batch."""
        source = self.source(form.model or subject.model)
        path = self.folder / "forms" / f"{source.stem}.npz"
        if not path.exists():
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1  # with more, ScatterND races
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
            feeds = first_items(feeds_for(source, subject.sizes), subject.sizes)
            np.savez(path, *session.run(None, feeds))
        return path

    @property
    def release(self) -> Path:
        return self.folder.absolute() / "release"

    def install_release(self) -> None:
        if not self.release.exists():
            source = f"git+file://{Path(__file__).resolve().parents[2]}@{LAST_RELEASE}"
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", self.release, source], check=True)

    def _by_peers(self, source: Path, subject: Subject, path: Path) -> None:
        """AutoCast gets a small sample, since it keeps every tensor of it in memory."""
        simplified, sample = path.with_suffix(".simplified.onnx"), path.with_suffix(".npz")
        run([sys.executable, "-m", "onnxsim", source, simplified], _LIMIT, simplified)
        np.savez(sample, **feeds_for(source, {**subject.sizes, **_CALIBRATION}))
        command = [self.autocast_python, "-m", "modelopt.onnx.autocast", "--keep_io_types"]
        files = ["--onnx_path", simplified, "--calibration_data", sample, "--output_path", path]
        run([*command, "--low_precision_type", "fp16", *files], _LIMIT, path)
        simplified.unlink()
