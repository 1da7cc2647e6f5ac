import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest

import neurun_py
from neurun_py import Config, ModelError, NeurunError
from support.commands import DIGITS
from support.compare import assert_close
from support.peers import run_litert

MANIFEST = {
    "major-version": "1",
    "minor-version": "1",
    "patch-version": "0",
    "configs": ["config.cfg"],
    "models": ["digits.tflite"],
    "model-types": ["tflite"],
}


def write_package(folder, manifest=MANIFEST, settings="BACKENDS=cpu\nOP_BACKEND_Conv2D=acl_cl\n"):
    root = folder / "package"
    (root / "metadata").mkdir(parents=True)
    (root / "metadata" / "MANIFEST").write_text(manifest if isinstance(manifest, str) else json.dumps(manifest))
    (root / "metadata" / "config.cfg").write_text(settings)
    shutil.copy(DIGITS, root)
    return root


def zipped(root, prefix="", separator="/"):
    with zipfile.ZipFile(root.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in filter(lambda path: path.is_file(), root.rglob("*")):
            archive.writestr(prefix + separator.join(path.relative_to(root).parts), path.read_bytes())
    return root.with_suffix(".zip")


def backends(session):
    return {step["op"]: step["backend"] for step in session.describe()["steps"] if step["op"] in ("Conv2D", "Softmax")}


FORMS = {"folder": lambda root: root, "zip": zipped}
MORE_FORMS = {"zipped folder": lambda root: zipped(root, "name/"), "from Windows": lambda root: zipped(root, "", "\\")}


@pytest.mark.parametrize("form", FORMS | MORE_FORMS)
def test_a_package_runs_with_its_own_settings(tmp_path, form):
    session = neurun_py.load((FORMS | MORE_FORMS)[form](write_package(tmp_path)))
    session = pickle.loads(pickle.dumps(session))
    assert backends(session) == {"Conv2D": "acl_like", "Softmax": "cpu"}
    image = np.random.default_rng(0).uniform(0, 255, (1, 28, 28, 1)).astype(np.float32)
    assert_close(session.run(image), run_litert(DIGITS, image))


def test_a_manifest_may_have_comments_and_trailing_commas(tmp_path):
    manifest = '// ours\n{"models": [".//digits.tflite", /* "old" */], "note": "\\",]", "configs": ["config.cfg"],}'
    assert backends(neurun_py.load(write_package(tmp_path, manifest)))["Conv2D"] == "acl_like"


def test_the_environment_wins_setting_by_setting(tmp_path):
    session = neurun_py.load(write_package(tmp_path), Config.from_env({"BACKENDS": "reference"}))
    assert backends(session) == {"Conv2D": "acl_like", "Softmax": "reference"}


def test_a_config_replaces_the_placement_only_if_it_has_one(tmp_path, caplog):
    package = write_package(tmp_path)
    assert backends(neurun_py.load(package, {"threads": 1, "optimize": False}))["Conv2D"] == "acl_like"
    assert not caplog.text
    assert backends(neurun_py.load(package, {"backends": ["cpu"]}))["Conv2D"] == "cpu"
    assert "is not used" in caplog.text


def test_an_unknown_setting_is_reported_once(tmp_path, caplog):
    neurun_py.load(write_package(tmp_path, settings="BACKEND=cpu"), Config.from_env({}))
    assert caplog.text.count("BACKEND is not honoured; did you mean BACKENDS?") == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (MANIFEST | {"models": ["../outside.tflite"]}, "lies outside the package"),
        (MANIFEST | {"models": ["metadata\\..\\..\\outside.tflite"]}, "lies outside the package"),
        (MANIFEST | {"models": [str(DIGITS)]}, "lies outside the package"),
        (MANIFEST | {"configs": ["../../outside.cfg"]}, "lies outside the package"),
        (MANIFEST | {"models": ["absent.tflite"]}, "it has no absent.tflite"),
        (MANIFEST | {"models": ["a\0b"]}, "a\\x00b"),
        (MANIFEST | {"models": ["metadata"]}, "metadata"),
        (MANIFEST | {"models": []}, "names no model"),
        (MANIFEST | {"models": [7]}, "not a list of names"),
        (MANIFEST | {"models": ["digits.tflite"] * 2}, "it joins 2 models"),
        (MANIFEST | {"model-types": ["tvn"]}, "model type tvn"),
        (MANIFEST | {"major-version": 2}, "major-version is 2"),
        ('{"models": ["a"], "models": ["b"]}', 'duplicate key "models"'),
        ('{"models": ', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "not a JSON object"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_wrong_manifest_is_refused(tmp_path, form, manifest, message):
    shutil.copy(DIGITS, tmp_path / "outside.tflite")
    (tmp_path / "outside.cfg").write_text("BACKENDS=cpu")
    with pytest.raises(NeurunError, match="package") as raised:
        neurun_py.load(FORMS[form](write_package(tmp_path, manifest)))
    assert message in str(raised.value)


def test_a_link_cannot_leave_the_package(tmp_path):
    package = write_package(tmp_path)
    (package / "digits.tflite").rename(tmp_path / "outside.tflite")
    (package / "digits.tflite").symlink_to(tmp_path / "outside.tflite")
    with pytest.raises(ModelError, match="a link that leaves the package"):
        neurun_py.load(package)


def test_a_plain_folder_and_a_damaged_zip_are_refused(tmp_path):
    with pytest.raises(ModelError, match="it is no nnpackage"):
        neurun_py.load(tmp_path)
    archive = zipped(write_package(tmp_path))
    data = archive.read_bytes()
    for damaged in (data[:-30], data[:5000] + bytes(100) + data[5100:]):
        archive.write_bytes(damaged)
        with pytest.raises(ModelError, match=r"package\.zip"):
            neurun_py.load(archive)
