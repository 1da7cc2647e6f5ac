"""The cache never gives a stale answer, leaks a model or fills a disk, and a user's file is theirs to overwrite."""

import errno
import os
import pickle
import shutil
import stat

import numpy as np
import onnx
import pytest

import neurun_py
from neurun_py.cache import folder, release
from neurun_py.config import operators
from neurun_py.runtime import processor
from support.commands import ROOT, install_toy, python, start_python
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime
from support.stored_models import dense

pytestmark = [pytest.mark.caches, pytest.mark.usefixtures("cache")]

FEED = {"x": np.linspace(-1, 1, 5 * 64, dtype=np.float32).reshape(5, 64)}
ONE_ROW = {"x": FEED["x"][:1]}


def check(path, model, feed=FEED, config=None):
    session = neurun_py.load(path, config)
    assert_close(session.run(feed), run_onnxruntime(model, feed))
    return session


def files_in(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file() and path.suffix != ".kernel")


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("external", [False, True])
def test_a_file_that_is_rewritten_with_the_same_size_and_time(tmp_path, external, compiled):
    path = tmp_path / "m.onnx"
    changed = tmp_path / "weights" if external else path
    for seed in (0, 1, 0, 1):
        (tmp_path / "new").mkdir(exist_ok=True)
        model = dense(tmp_path / "new" / "m.onnx", seed, external)
        for new in (tmp_path / "new").iterdir():
            if new.name == changed.name or not (tmp_path / new.name).exists():
                (tmp_path / new.name).write_bytes(new.read_bytes())
            new.unlink()
        os.utime(changed, (1, 1))
        for _ in range(2):
            check(path, model)
    assert len(compiled) == 2


@pytest.mark.usefixtures("either_size")
def test_data_that_is_written_through_a_mapping(tmp_path):
    dense(tmp_path / "m.onnx", external=True)
    mapping = np.memmap(tmp_path / "weights", np.float32, "r+")
    for value in (1, 2, 3):
        mapping[:] = value
        assert_close(
            neurun_py.load(tmp_path / "m.onnx").run(np.ones((2, 64), "f"))["y"], np.full((2, 48), 64.0 * value, "f")
        )


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("config", [None, {"cache": False}])
def test_a_session_keeps_the_model_that_it_loaded(tmp_path, external, is_cached, config):
    model = dense(tmp_path / "m.onnx", external=external)
    if is_cached:
        check(tmp_path / "m.onnx", model)
    session = neurun_py.load(tmp_path / "m.onnx", config)
    for path in tmp_path.glob("[mw]*"):
        path.write_bytes(b"")
    folder.trim(-1)
    for feed in (FEED, ONE_ROW):
        assert_close(session.run(feed), run_onnxruntime(model, feed))
    if not external:
        assert_close(pickle.loads(pickle.dumps(session)).run(FEED), run_onnxruntime(model, FEED))


def test_all_that_decides_a_plan_is_in_its_key(tmp_path, monkeypatch, compiled):
    model = dense(path := tmp_path / "m.onnx")

    def is_new(**arguments):
        before = len(compiled)
        neurun_py.load(path, **arguments).run(FEED)
        return len(compiled) > before

    assert is_new(threads=1) and not is_new(config={"threads": 1})
    pins = {"*": "acl_like", "**": "cpu"}
    configs = [
        {"optimize": False},
        {"backends": ["acl_like"]},
        {"nodes": pins},
        {"nodes": dict(reversed(pins.items()))},
    ]
    assert all(is_new(config=config, threads=1) for config in configs)
    assert is_new(threads=2) and is_new(shapes={"x": (5, 64)}, threads=1) and is_new(outputs=["t0"], threads=1)
    other_target = processor.target()._replace(name="another")
    for change in (
        lambda patch: patch.setattr(release, "digest", lambda: "another"),
        lambda patch: patch.setattr(processor, "target", lambda: other_target),
        lambda patch: patch.setitem(operators.REGISTERED, "ours.Operator", None),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert is_new(threads=1)
    assert not is_new(threads=1)
    check(path, model)


def test_an_edit_of_the_package_is_another_release_and_a_copy_is_not(tmp_path):
    shutil.copytree(ROOT / "neurun_py", tmp_path / "neurun_py", ignore=shutil.ignore_patterns("__pycache__"))

    def digest():
        return python("-c", "from neurun_py.cache import release; print(release.digest())", cwd=tmp_path).out.strip()

    assert digest() == digest() == release.digest()
    source = tmp_path / "neurun_py" / "passes" / "engine.py"
    status = source.stat()
    source.write_bytes(source.read_bytes().replace(b"the", b"THE", 1))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest() not in (release.digest(), "")


def test_what_code_of_the_users_shapes_is_not_stored(tmp_path, cache, monkeypatch):
    install_toy(tmp_path, monkeypatch)
    check(tmp_path / "m.onnx", dense(tmp_path / "m.onnx"), config={"backends": ["toy", "cpu"]})
    b = OnnxBuilder()
    onnx.save(b.model(b.Add(b.input((3,)), b.Neg(np.ones(3, "f")))), tmp_path / "custom.onnx")
    monkeypatch.setattr(operators, "REGISTERED", {})
    for factor in (2, 3):
        neurun_py.register_operator("ai.onnx.Neg", lambda _, x: x, lambda _, x, factor=factor: factor * x)
        assert_close(*neurun_py.load(tmp_path / "custom.onnx").run(np.zeros(3, "f")).values(), np.full(3, factor, "f"))
    assert not list(cache.rglob("*.plan"))


def test_a_processor_counts_only_by_the_features_that_kernels_use(monkeypatch):
    def target(features):
        monkeypatch.setenv("NUMBA_CPU_FEATURES", ",".join(f"+{name}" for name in features) + ",-sha,-rdseed")
        return python("-c", "from neurun_py.runtime import processor; print(processor.native().name)").out.strip()

    own = processor.host().features
    assert target(own) == target({*own, "sve2", "waitpkg"}) == processor.native().name
    assert target(()) in ("x86-64", "armv8-a")


def test_code_for_a_better_processor_is_an_error_and_no_crash(tmp_path, monkeypatch):
    dense(tmp_path / "m.onnx")
    other = processor.host()._replace(architecture="other")
    monkeypatch.setattr(processor, "host", lambda: other)
    with pytest.raises(neurun_py.ConfigError, match=r"m\.onnx: its code is for another processor"):
        neurun_py.load(tmp_path / "m.onnx").run(FEED)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied", "deleted", "swapped"])
def test_damaged_entries(tmp_path, cache, damage, compiled):
    model = dense(path := tmp_path / "m.onnx", external=True)
    check(path, model)
    entries = files_in(cache)
    assert {".plan", ".weights", ".fact"} <= {entry.suffix for entry in entries}
    for entry, other in zip(entries, entries[1:] + entries[:1], strict=True):
        folder.trim(-1)
        check(path, model)
        whole = entry.read_bytes() if entry.exists() else b"a stamp"
        middle = len(whole) // 2
        flipped = whole[:middle] + bytes([whole[middle] ^ 0x40]) + whole[middle + 1 :]
        content = {"flipped": flipped, "cut": whole[:middle], "swapped": other.exists() and other.read_bytes()}
        entry.with_name("0123.draft").write_bytes(whole[:middle])
        entry.unlink(missing_ok=True)
        if damage != "deleted":
            entry.write_bytes(content.get(damage) or b"")
        for feed in (FEED, ONE_ROW):
            check(path, model, feed)
        before = len(compiled)
        check(path, model)
        assert len(compiled) == before


def test_large_weights_that_are_changed_in_place(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(folder, "LEAST_MAPPED_BYTES", 2000)
    monkeypatch.setattr(folder, "LEAST_SEALED_BYTES", 2000)
    check(tmp_path / "m.onnx", model := dense(tmp_path / "m.onnx"))
    with next(cache.rglob("*.weights")).open("r+b") as file:
        file.seek(1000)
        file.write(bytes(1000))
    check(tmp_path / "m.onnx", model)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("fault", ["a file", "full", "nearly full", "read-only"])
def test_a_folder_that_takes_nothing(tmp_path, cache, monkeypatch, caplog, fault):
    def fail(*_, **__):
        code = errno.ENOSPC if fault == "full" else errno.EROFS
        raise OSError(code, os.strerror(code))

    model = dense(tmp_path / "m.onnx", external=True)
    if fault == "a file":
        cache.write_text("")
    elif fault == "nearly full":
        usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        monkeypatch.setattr(*((folder.Draft, "write") if fault == "full" else (folder, "_make")), fail)
    for _ in range(2):
        check(tmp_path / "m.onnx", model)
    assert ["cannot be cached here" in message for message in caplog.messages] == [True]
    assert not files_in(cache)


def test_without_a_home_nothing_is_written(tmp_path, monkeypatch, caplog):
    for name in ("NEURUN_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.chdir(tmp_path)
    check("m.onnx", dense(tmp_path / "m.onnx"))
    assert os.listdir() == ["m.onnx"] and "no home folder" in caplog.text


def test_it_drops_what_was_used_least_recently(tmp_path, cache, monkeypatch, compiled):
    models = [dense(tmp_path / f"{seed}.onnx", seed) for seed in range(3)]
    check(tmp_path / "0.onnx", models[0])
    for kernel in cache.glob("*.kernel"):
        kernel.unlink()
    one = sum(entry.nbytes for entry in folder.entries())
    monkeypatch.setenv("NEURUN_CACHE_GB", f"{2.2 * one / 1e9:.9f}")
    for number in (1, 0, 2, 0):
        check(tmp_path / f"{number}.onnx", models[number])
    assert len(compiled) == 3 and sum(entry.nbytes for entry in folder.entries()) <= 2.2 * one
    check(tmp_path / "1.onnx", models[1])
    assert len(compiled) == 4


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("how", ["bytes", "pickle", "config"])
def test_no_weights_reach_the_disk(tmp_path, cache, how):
    model = dense(tmp_path / "m.onnx")
    session = neurun_py.load(tmp_path / "m.onnx", {"cache": False}) if how == "config" else neurun_py.load(model)
    session = pickle.loads(pickle.dumps(session)) if how == "pickle" else session
    assert_close(session.run(FEED), run_onnxruntime(model, FEED))
    assert not files_in(cache)


def test_no_value_of_an_input_is_stored(tmp_path, cache):
    b = OnnxBuilder()
    onnx.save(b.model(b.ReduceSum(b.input((2, 3, 4, 5), "x"), b.input(np.int64([3]), "axis"))), tmp_path / "m.onnx")
    neurun_py.load(tmp_path / "m.onnx").run(b.feed)
    assert not list(cache.rglob("*.plan"))


@pytest.mark.skipif(os.name == "nt", reason="it is about permissions")
@pytest.mark.usefixtures("either_size")
def test_entries_are_private_and_those_that_others_can_write_are_not_run(tmp_path, cache, compiled):
    check(tmp_path / "m.onnx", model := dense(tmp_path / "m.onnx"))
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in [cache / "models", *files_in(cache)])
    next(cache.rglob("*.plan")).chmod(0o666)
    check(tmp_path / "m.onnx", model)
    assert len(compiled) == 2


RACE = """
import pathlib, sys, numpy as np, neurun_py
from neurun_py.cache import folder
folder.LEAST_MAPPED_BYTES = folder.LEAST_SEALED_BYTES = 2000
for turn in range(3):
    session = neurun_py.load(sys.argv[1], threads=1)
    if turn == 1 and sys.argv[2] == "0":
        for entry in folder.entries():
            if not entry.path.endswith(".kernel"):
                pathlib.Path(entry.path).unlink(missing_ok=True)
    print(*[session.run(np.ones((rows, 64), "f"))["y"].sum() / rows for rows in (5, 1)])
"""


def test_eight_processes_race_while_one_evicts(tmp_path, monkeypatch, cache):
    model = dense(tmp_path / "m.onnx", external=True)
    monkeypatch.setattr("neurun_py.simd.cache._by_form", {})
    monkeypatch.setattr("neurun_py.simd.cache._by_key", {})
    for rows in (5, 1):  # the kernels, which each process would otherwise compile
        neurun_py.load(model, threads=1).run(np.ones((rows, 64), "f"))
    expected = run_onnxruntime(model, {"x": np.ones((1, 64), "f")})["y"].sum()
    for process in [start_python("-c", RACE, tmp_path / "m.onnx", number) for number in range(8)]:
        out, err = process.communicate()
        assert process.returncode == 0, err
        np.testing.assert_allclose(np.float32(out.split()), [expected] * 6, rtol=1e-5)
    assert not list(cache.rglob("*.draft"))


def test_nothing_is_stored_after_an_upgrade_under_the_process(tmp_path, cache, monkeypatch):
    dense(tmp_path / "m.onnx")
    monkeypatch.setattr(release, "IMPORTED_NS", 0)
    neurun_py.load(tmp_path / "m.onnx").run(np.ones((2, 64), "f"))
    assert not list(cache.rglob("*.plan"))


def test_a_first_run_in_a_thread_that_outlives_the_main_one(tmp_path):
    dense(tmp_path / "m.onnx")
    program = """
import sys, threading, numpy as np, neurun_py
session = neurun_py.load(sys.argv[1], threads=1)
def work():
    threading.main_thread().join()
    print(session.run(np.ones((2, 64), "f"))["y"].shape)
threading.Thread(target=work).start()
"""
    assert python("-c", program, tmp_path / "m.onnx")[1:] == ("(2, 48)\n", "")
