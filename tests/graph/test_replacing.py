"""Writing over a model: links, shared weights, permissions and other runs."""

import itertools
import os
import shutil
import stat
import sys
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import onnx
import pytest

import onnxfix
from tests.support import assert_same, operators, parse, run

FEEDS = {"x": np.linspace(-1, 1, 32, dtype=np.float32)[None]}
QUICK = {"verify": "none", "target": "11"}
FP16 = QUICK | {"precision": "fp16"}

# An audit hook cannot be removed, so there is one, which calls whoever is listening.
LISTENERS = []
sys.addaudithook(lambda event, arguments: LISTENERS and LISTENERS[0](event, arguments))


@contextmanager
def before_each_step(folder, action):
    """Calls `action` before each thing that this process does to a file in `folder`."""

    def listen(event, arguments):
        if event.startswith(("open", "os.")) and str(folder) in str(arguments[:1]):
            LISTENERS.clear()
            action()
            LISTENERS.append(listen)

    LISTENERS.append(listen)
    try:
        yield
    finally:
        LISTENERS.clear()


def network(seed=0, activation="Elu"):
    model = parse(
        f"g (float[1,32] x) => (float[1,32] y) {{ [a] h = MatMul(x, w) [b] y = {activation}(h) }}"
    )
    weight = np.random.default_rng(seed).normal(size=(32, 32)).astype(np.float32) / 4
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def save_pair(path, model=None, location=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    location = location or f"{path.name}.data"
    onnx.save(deepcopy(model or network()), path, save_as_external_data=True, location=location)
    return path


def assert_computes(path, model):
    """In onnxruntime, through onnx.load, and as far as onnxfix can tell."""
    for loaded in (path, onnx.load(path)):
        assert_same(run(model, FEEDS), run(loaded, FEEDS), tolerance=2e-2)
    assert onnxfix.check(path, target="11").ok


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def notes(result):
    return " ".join(result.verification.notes)


def cached(root, names=("m.onnx", "m.onnx.data"), hard=False):
    """A model as a Hugging Face cache holds it."""
    path = save_pair(root / "snapshots" / "abc" / "m.onnx")
    (root / "blobs").mkdir()
    for number, name in enumerate(names):
        blob = path.with_name(name).rename(root / "blobs" / str(number))
        if hard:
            path.with_name(name).hardlink_to(blob)
        else:
            path.with_name(name).symlink_to(f"../../blobs/{number}")
    return path


@pytest.mark.parametrize("options", [QUICK, FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    ("names", "hard"),
    [
        (["m.onnx", "m.onnx.data"], False),
        (["m.onnx"], False),
        (["m.onnx", "m.onnx.data"], True),
        (["m.onnx.data"], True),
    ],
)
def test_in_place_in_a_cache_loads_and_changes_no_blob(tmp_path, names, hard, options):
    path = cached(tmp_path, names, hard)
    blobs = contents(tmp_path / "blobs")

    result = onnxfix.apply(path, in_place=True, **options)

    assert result.ok and contents(tmp_path / "blobs") == blobs
    assert_computes(path, network())
    assert ("link and is now a file" in notes(result)) == ("m.onnx" in names)


def test_a_whole_cache_through_a_linked_folder(cli, tmp_path):
    path = cached(tmp_path / "cache")
    shutil.copytree(path.parent, path.parent.with_name("def"), symlinks=True)
    (tmp_path / "here").symlink_to("cache/snapshots")

    done = cli("apply", "here", "--in-place", "--verify=reference", "--report=r.json")

    assert done.returncode == 0
    assert "here/abc/m.onnx was a link and is now a file; ../../blobs/0 was not" in done.stdout
    assert "was a link" in notes(onnxfix.load_report("r.json")[1])
    for snapshot in ("abc", "def"):
        assert_computes(tmp_path / "here" / snapshot / "m.onnx", network())


@pytest.mark.parametrize("name", ["parts", "parts/w"])
def test_in_place_with_a_link_only_on_the_way_to_the_weights(tmp_path, name):
    (tmp_path / "parts").mkdir()
    path = save_pair(tmp_path / "m.onnx", location="parts/w")
    (tmp_path / name).symlink_to((tmp_path / name).rename(tmp_path / "real"))
    assert onnxfix.apply(path, in_place=True, **QUICK).ok
    assert_computes(path, network())


def test_weights_alone_in_a_cache_are_refused_as_onnxruntime_refuses_them(tmp_path):
    path = cached(tmp_path, ["m.onnx.data"])
    before = contents(path.parent)
    with pytest.raises(onnxfix.InputError, match=r"it is a link to .*; replace it with a copy"):
        onnxfix.apply(path, in_place=True, **QUICK)
    assert contents(path.parent) == before


def test_an_output_that_is_a_link_is_replaced_and_its_target_kept(tmp_path):
    output = cached(tmp_path)
    blobs = contents(tmp_path / "blobs")
    result = onnxfix.apply(save_pair(tmp_path / "new.onnx", network(1)), output, **QUICK)
    assert contents(tmp_path / "blobs") == blobs and "was a link" in notes(result)
    assert_computes(output, network(1))


def test_a_report_that_is_a_link_is_replaced_and_says_so(cli, write, tmp_path):
    (tmp_path / "old.json").write_text("old")
    (tmp_path / "r.json").symlink_to("old.json")
    assert "r.json was a link" in cli("check", write(network()), "--report=r.json").stderr
    assert (tmp_path / "old.json").read_text() == "old"


def test_a_file_that_would_not_load_from_its_place_replaces_nothing(tmp_path):
    output = tmp_path / "out" / "c:m.onnx"  # as a location, this names a drive
    output.parent.mkdir()
    output.write_bytes(b"old")
    with pytest.raises(onnxfix.InputError, match="not written, as it would not load"):
        onnxfix.apply(save_pair(tmp_path / "m.onnx"), output, **QUICK)
    assert contents(output.parent) == {output.name: b"old"}


def test_a_model_that_text_cannot_hold_is_refused_clearly(tmp_path):
    model = network()
    model.graph.node[0].CopyFrom(onnx.helper.make_node("Op", ["x", "w"], ["h"], blob=b"\xff"))
    with pytest.raises(onnxfix.InputError, match="not UTF-8"):
        onnxfix.apply(model, tmp_path / "m.onnxtxt", plugin=["Op"], **QUICK)
    assert not contents(tmp_path)


@pytest.mark.parametrize("external", [False, True])
def test_weights_that_onnxfix_did_not_write_are_kept(write, tmp_path, external):
    output = save_pair(tmp_path / "a.onnx")
    copy = shutil.copy(output, tmp_path.parent / f"{tmp_path.name}.onnx")
    source = save_pair(tmp_path / "c.onnx", network(1)) if external else write(network(1))

    result = onnxfix.apply(source, output, **QUICK)

    assert "no longer uses" in notes(result) and "a.onnx.data" in notes(result)
    assert_same(run(network(), FEEDS), run(shutil.move(copy, tmp_path / "copy.onnx"), FEEDS))
    assert_computes(output, network(1))


@pytest.mark.parametrize("name", ["copy.onnx", "a.onnx.bak", ".hidden"])
def test_weights_that_onnxfix_wrote_are_kept_while_a_copy_uses_them(tmp_path, name):
    output = tmp_path / "out" / "a.onnx"
    sources = [save_pair(tmp_path / f"{seed}.onnx", network(seed)) for seed in range(3)]
    onnxfix.apply(sources[0], output, **QUICK)
    copy = shutil.copy(output, output.with_name(name))

    for source in sources[1:]:
        onnxfix.apply(source, output, **QUICK)

    assert_computes(copy, network(0))
    assert_computes(output, network(2))
    assert set(contents(output.parent)) == {name, "a.onnx", "a.onnx.data", "a.onnx.2.data"}


def test_an_old_copy_never_finds_newer_weights_under_its_own_name(tmp_path):
    source, output = save_pair(tmp_path / "in" / "m.onnx"), tmp_path / "m.onnx"
    names = []
    for _ in range(3):
        assert not notes(onnxfix.apply(source, output, **QUICK))
        names += [path.name for path in tmp_path.glob("*.data")]
    assert names == ["m.onnx.data", "m.onnx.1.data", "m.onnx.2.data"]


@pytest.mark.parametrize("over_an_earlier_result", [False, True])
def test_with_two_runs_the_output_is_always_a_matching_pair(tmp_path, over_an_earlier_result):
    models = {"Abs": network(0, "Abs"), "Neg": network(1, "Neg")}
    first, second = (save_pair(tmp_path / f"{name}.onnx", model) for name, model in models.items())

    def assert_pair(output):
        model = models[operators(onnx.load(output))[-1]]
        assert_same(run(model, FEEDS), run(output, FEEDS))

    def race(output, moment):
        """The second run happens before step `moment` of the first. Says whether there was one."""
        steps = itertools.count()

        def step():
            if (number := next(steps)) == moment:
                onnxfix.apply(second, output, **QUICK)
            if number >= moment:
                assert_pair(output)

        if over_an_earlier_result:
            onnxfix.apply(first, output, **QUICK)
        with before_each_step(output.parent, step):
            onnxfix.apply(first, output, **QUICK)
        assert_pair(output)
        return next(steps) > moment

    last = next(n for n in itertools.count() if not race(tmp_path / f"run{n}" / "m.onnx", n))
    assert last > 5


def test_a_model_that_changes_during_the_run_is_not_mixed_with_the_old_one(write, tmp_path):
    path, newer = write(network()), write(network(1, "Neg"), "newer.onnx")
    expected = newer.read_bytes()

    def export_again():
        if newer.exists() and any(tmp_path.glob(".onnxfix-*")):
            newer.replace(path)

    with (
        before_each_step(tmp_path, export_again),
        pytest.raises(onnxfix.InputError, match="changed during the run"),
    ):
        onnxfix.apply(path, in_place=True, **QUICK)
    assert contents(tmp_path) == {path.name: expected}


@pytest.mark.parametrize(("model", "weights"), [(0o600, 0o600), (0o644, 0o600), (0o664, 0o660)])
def test_permissions_are_kept_and_never_wider(tmp_path, model, weights):
    path = save_pair(tmp_path / "m.onnx")
    path.chmod(model)
    (tmp_path / "m.onnx.data").chmod(weights)
    seen = set()

    with before_each_step(tmp_path, lambda: seen.update(modes(tmp_path).items())):
        onnxfix.apply(path, in_place=True, **FP16)

    assert modes(tmp_path) == {"m.onnx": model, "m.onnx.data": weights, "m.onnx.1.data": weights}
    assert any(name.endswith(".tmp") for name, _ in seen)
    for name, mode in seen:
        assert not mode & ~(weights if name.endswith(".data") else model), name


def test_weights_for_a_private_output_are_private(write, tmp_path):
    output = write(network(), "out/m.onnx")
    output.chmod(0o600)
    onnxfix.apply(save_pair(tmp_path / "m.onnx"), output, **QUICK)
    assert modes(output.parent) == {"m.onnx": 0o600, "m.onnx.data": 0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_and_the_group_are_kept(tmp_path):
    path = save_pair(tmp_path / "m.onnx")
    for file in tmp_path.iterdir():
        os.chown(file, 1234, 5678)
    onnxfix.apply(path, in_place=True, **FP16)
    owners = [(file.stat().st_uid, file.stat().st_gid) for file in tmp_path.iterdir()]
    assert owners == [(1234, 5678)] * 3
