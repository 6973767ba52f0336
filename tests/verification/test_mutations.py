"""`verify`, with generated inputs alone, must catch the small faults that change the results.

The seeded profile tries a dozen in each model. `--hypothesis-profile long -s` tries every one.
"""

from collections import Counter

import numpy as np
from hypothesis import settings

import onnxfix
from tests.support import session_of
from tests.verification.mutants import mutants
from tests.verification.mutation_subjects import subjects

FP32_TOLERANCE = 1e-4


def outputs_of(model, samples):
    """None for each sample that the model refuses."""

    def attempt(feeds):
        try:
            return session.run(None, feeds)
        except Exception:
            return None

    try:
        session = session_of(model)
    except Exception:
        return [None] * len(samples)
    return [attempt(feeds) for feeds in samples]


def differs(want, got):
    if want.shape != got.shape or not np.array_equal(want < -1e8, got < -1e8):
        return True
    want, got = want[want > -1e8].astype(float), got[want > -1e8].astype(float)
    return not np.linalg.norm(got - want) <= FP32_TOLERANCE * np.linalg.norm(want)


def changes_results(expected, actual):
    """A model that never runs would be too easy to catch, and does not count."""
    return any(actual) and any(
        got is None or any(map(differs, want, got))
        for want, got in zip(expected, actual, strict=True)
    )


def test_planted_faults_are_caught():
    rng, is_long = np.random.default_rng(0), settings().max_examples > 100
    planted, missed = Counter(), []
    for name, (model, draw) in subjects().items():
        assert onnxfix.verify(model, model, verify="reference").ok, name
        samples = [draw(rng) for _ in range(100 if is_long else 20)]
        expected = outputs_of(model, samples)
        assert all(expected), name
        faults = list(mutants(model))
        for number in rng.permutation(len(faults))[: None if is_long else 12]:
            kind, place, plant = faults[number]
            if changes_results(expected, outputs_of(mutant := plant(), samples)):
                planted[kind] += 1
                if not onnxfix.verify(model, mutant, verify="reference").verification.failure:
                    missed.append(f"{name}: {kind} at {place}")
    print(planted.total(), "faults:", dict(planted), "missed:", *missed, sep="\n")
    assert planted.total() >= 50 and {"sign", "axis", "index", "branch", "mask"} <= set(planted)
    assert len(missed) <= planted.total() / 100, missed
