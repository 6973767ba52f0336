"""Level `run`'s judgement, with onnxruntime under TF32 as the runner, so that no GPU is needed."""

from onnxfix.graph.io.load import load
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import open_runtime
from onnxfix.settings import make_settings
from onnxfix.targets import parse_target
from onnxfix.verification.compare import EXACT, Tolerance
from onnxfix.verification.grading import Trial
from onnxfix.verification.judgement import Judgement
from onnxfix.verification.original.baseline import Baseline
from onnxfix.verification.original.noise import round_to_tf32


def run_step(original, candidate, unprobed=None, **options):
    """The step, and how many runs with probes it took. The three models are paths.

    `unprobed` is what the engine computes when it has no probes.
    """
    with open_runtime(make_settings(options), parse_target("rtx")) as runtime:
        original, candidate, unprobed = (
            ModelFile(path, load(path)) for path in (original, candidate, unprobed or candidate)
        )
        files = []

        def runner(file, inputs):
            files.append(file)
            return list(map(runtime.session(file, edit=round_to_tf32).run, inputs))

        baseline, trial = Baseline(runtime, original), Trial(candidate, {})
        actual = dict(enumerate(runner(unprobed, baseline.samples)))
        gaps = [gap for n, got in actual.items() for gap in baseline.differences(n, got, False)]
        judgement = Judgement(baseline, trial, "run", "it matches", Tolerance(EXACT), False, True)
        return judgement.of(gaps, runner, actual)[0], len(files) - 1
