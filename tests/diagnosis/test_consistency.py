"""What `diagnose` prints must agree with its exit status, and lead somewhere new."""

import shlex

import onnxfix
from tests.support import ROOT

TF32_FLOOR = ROOT / "tests" / "cases" / "precision" / "tf32-floor.onnx"


def test_a_large_error_from_tf32_is_a_divergence(cli):
    done = cli("diagnose", TF32_FLOOR)
    assert done.returncode == 1
    assert "tf32" in done.stdout and "No divergence" not in done.stdout


def test_the_recommended_command_does_not_recommend_itself(cli, write):
    first = onnxfix.diagnose(write("g (float[4] x) => (float[4] y) { y = Unheard(x) }"))
    words = shlex.split(first.next_command)
    assert words[:2] == ["onnxfix", "diagnose"]
    again = cli(*words[1:])
    assert again.returncode == 1 and "Next" not in again.stdout
