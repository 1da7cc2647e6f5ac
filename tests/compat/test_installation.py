"""`install` and the launcher. Each case is a process of its own, since neither can be undone."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support.commands import DIGITS, ROOT
from support.compare import assert_close
from support.onnx_builder import OnnxBuilder
from support.peers import run_onnxruntime
from support.tflite_builder import TfliteBuilder

pytest.importorskip("onnxruntime")
pytest.importorskip("ai_edge_litert")

REFERENCE = ROOT / "configs" / "reference.yaml"
X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 2, 4, 4)
PRELUDE = f"""
import sys
DIGITS, REFERENCE = {str(DIGITS)!r}, {str(REFERENCE)!r}

def is_ours(session):
    return "reference" in session.session.lir()

def check(session):
    import numpy as np
    assert is_ours(session)
    assert np.allclose(session.run(None, {{"x": np.load("x.npy")}})[0], np.load("y.npy"), atol=1e-5)
"""
HIDE_THE_PACKAGES = """
import importlib.machinery, sys
find = importlib.machinery.PathFinder.find_spec
hidden = ("onnxruntime", "ai_edge_litert", "tflite_runtime")
importlib.machinery.PathFinder.find_spec = lambda name, *more: None if name in hidden else find(name, *more)
importlib.machinery.PathFinder.find_distributions = lambda *_: ()
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = OnnxBuilder()
    convolved = b.Conv(b.input(X, "x"), b.noise(3, 2, 3, 3))
    y = b.BatchNormalization(convolved, b.noise(3), b.noise(3), b.noise(3), b.noise(3) + 2)
    onnx.save(b.model(helper.make_tensor_value_info(y, TensorProto.FLOAT, [1, 3, 2, 2])), "model.onnx")
    np.save("x.npy", X)
    np.save("y.npy", run_onnxruntime("model.onnx", X)[y])
    b = OnnxBuilder()
    onnx.save(b.model(b.node("ai.onnx.ml.Binarizer", b.input(X, "x"))), "unsupported.onnx")


def python(*words):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=environment)


def run(code, *launcher, before=""):
    with open("program.py", "w") as file:
        file.write(before + PRELUDE + textwrap.dedent(code))
    outcome = python(*launcher, "program.py")
    assert outcome.returncode == 0, outcome.stderr
    return outcome


def test_nothing_changes_until_it_is_called_and_nothing_more_the_second_time():
    run("""
        finders = list(sys.meta_path)
        import neurun_py.compat as compat
        assert sys.meta_path == finders and "numpy" not in sys.modules
        compat.InferenceSession, compat.Interpreter
        import onnxruntime as ort
        earlier = ort.InferenceSession("model.onnx")
        assert not hasattr(earlier, "session")
        compat.install(REFERENCE)
        state = ort.InferenceSession, list(sys.meta_path)
        compat.install()
        assert state == (ort.InferenceSession, sys.meta_path)
        check(ort.InferenceSession("model.onnx"))
        assert "ai_edge_litert" not in sys.modules
        import numpy as np
        assert np.allclose(earlier.run(None, {"x": np.load("x.npy")})[0], np.load("y.npy"), atol=1e-5)
    """)


def test_what_the_program_imported_earlier_follows():
    run("""
        import pickle
        import numpy as np
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
        from onnxruntime import InferenceSession, IOBinding, OrtValue, SessionOptions
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

        class Mine(InferenceSession):
            def __init__(self, path):
                super().__init__(path)
                self.path = path
            def __getstate__(self):
                return self.path
            def __setstate__(self, path):
                self.__init__(path)

        held, value = [InferenceSession, IOBinding, Interpreter], OrtValue.ortvalue_from_numpy(np.load("x.npy"))
        import neurun_py.compat as compat
        compat.install(REFERENCE)
        assert SessionOptions is compat.SessionOptions
        for make in (InferenceSession, held[0], Mine, lambda path: pickle.loads(pickle.dumps(Mine(path)))):
            session = make("model.onnx")
            check(session)
            assert isinstance(session, InferenceSession) and isinstance(session, held[0])
        assert isinstance(session, Mine)
        binding = held[1](session)
        binding.bind_ortvalue_input("x", value)
        binding.bind_output(session.get_outputs()[0].name)
        session.run_with_iobinding(binding)
        assert isinstance(binding.get_outputs()[0], OrtValue)
        try:
            session.run(None, {})
        except InvalidArgument:
            pass
        else:
            raise AssertionError
        interpreter = held[2](DIGITS, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        assert isinstance(interpreter, compat.Interpreter)
        interpreter.allocate_tensors()
        interpreter.invoke()
    """)


@pytest.mark.parametrize("hiding", ["", HIDE_THE_PACKAGES], ids=["installed", "not installed"])
def test_later_imports_get_the_adapters(hiding):
    outcome = run(
        """
        import neurun_py.compat as compat
        compat.install(REFERENCE)
        assert "onnxruntime" not in sys.modules
        import importlib.metadata, importlib.util
        assert importlib.util.find_spec("onnxruntime")
        import onnxruntime as ort
        import tflite_runtime.interpreter as tflite
        from ai_edge_litert.interpreter import Interpreter
        from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented
        assert ort.__version__ == importlib.metadata.version("onnxruntime")
        assert tflite.Interpreter is Interpreter is compat.Interpreter
        check(ort.InferenceSession("model.onnx", providers=ort.get_available_providers()))
        check(ort.capi.onnxruntime_inference_collection.InferenceSession("model.onnx"))
        try:
            ort.InferenceSession("unsupported.onnx")
        except NotImplemented as error:
            print(error, bool(importlib.util.find_spec("onnxruntime.quantization")))
        """,
        before=hiding,
    )
    assert outcome.stdout.startswith("unsupported.onnx") and "Binarizer" in outcome.stdout
    assert outcome.stdout.split()[-1] == str(not hiding)


def save_classifier():
    """As skl2onnx writes a LogisticRegression."""
    settings = {"coefficients": [1.0, 0.0, 0.0, 1.0], "intercepts": [0.0, 0.0], "post_transform": "SOFTMAX"}
    labels = {"classlabels_strings": ["a", "b"], "domain": "ai.onnx.ml"}
    nodes = [
        helper.make_node("LinearClassifier", ["x"], ["label", "scores"], **settings, **labels),
        helper.make_node("ZipMap", ["scores"], ["shares"], **labels),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 2])
    outputs = [helper.make_tensor_value_info("label", TensorProto.STRING, ["rows"]), onnx.ValueInfoProto(name="shares")]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    graph = helper.make_graph(nodes, "classifier", [x], outputs)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "classifier.onnx")


def test_with_fallback_one_program_uses_both_runtimes_and_without_it_the_error_names_the_flag():
    save_classifier()
    code = """
        import multiprocessing, numpy as np, onnxruntime as ort

        class Counting(ort.InferenceSession):
            def run(self, *arguments):
                return "counted", *super().run(*arguments)

        def classify(_):
            options, run_options = ort.SessionOptions(), ort.RunOptions()
            options.add_free_dimension_override_by_name("rows", 2)
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
            session = Counting("classifier.onnx", options, providers=["CPUExecutionProvider"])
            assert isinstance(session, ort.InferenceSession) and session.get_inputs()[0].shape == [2, 2]
            x = ort.OrtValue.ortvalue_from_numpy(np.float32([[0, np.log(3)], [1, 0]]))
            mark, labels, shares = session.run(None, {"x": x}, run_options)
            return mark, list(labels), round(shares[0]["b"], 4)

        if __name__ == "__main__":
            check(ort.InferenceSession("model.onnx"))
            assert classify(0) == classify(0) == ("counted", ["b", "a"], 0.75)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(classify, [0]) == [classify(0)]
            try:
                ort.InferenceSession(b"\\x08damaged")
            except Exception as error:
                print(error)
    """
    launcher = "-m", "neurun_py.compat", "--config", REFERENCE
    outcome = run(code, *launcher, "--fallback")
    warnings = outcome.stderr.splitlines()
    assert len(warnings) == 2 and warnings[0] == warnings[1]  # one in each process
    assert "LinearClassifier" in warnings[0] and warnings[0].endswith("it runs on ONNX Runtime instead")
    assert "ONNX Runtime refuses it too" in outcome.stdout
    outcome = python(*launcher, "program.py")
    assert outcome.returncode == 1 and "LinearClassifier" in outcome.stderr and "--fallback" in outcome.stderr


def test_a_fallback_needs_the_real_runtime():
    code = """
        import neurun_py.compat
        neurun_py.compat.install(fallback=True)
        try:
            neurun_py.compat.InferenceSession("unsupported.onnx")
        except neurun_py.UnsupportedError as error:
            print(error)
    """
    printed = run(code, before=HIDE_THE_PACKAGES).stdout
    assert "Binarizer" in printed and "ONNX Runtime is not installed" in printed


def test_an_interpreter_falls_back_to_litert():
    b = TfliteBuilder()
    results = [b.tensor(), b.tensor(dtype="uint8")]
    b.op("HASHTABLE_LOOKUP", b.input([2], "int32"), [0, 1], [[2.0], [3.0]], out=results)
    with open("refused.tflite", "wb") as file:
        file.write(b.finish(results[0]))
    outcome = run("""
        import numpy as np
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
        import neurun_py.compat

        class Own(Interpreter):
            def scores(self):
                self.allocate_tensors()
                (x,), (y,) = self.get_input_details(), self.get_output_details()
                self.set_tensor(x["index"], np.ones(x["shape"], x["dtype"]))
                self.invoke()
                return self.get_tensor(y["index"])

        def scores(path):
            interpreter = Own(path, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
            return interpreter.scores(), hasattr(interpreter, "_neurun_real")

        expected, _ = scores("refused.tflite")
        neurun_py.compat.install(REFERENCE)
        try:
            scores("refused.tflite")
        except RuntimeError as error:
            print(error)
        neurun_py.compat.install(fallback=True)
        actual, is_real = scores("refused.tflite")
        assert is_real and actual.tolist() == expected.tolist() == [[3], [3]] and not scores(DIGITS)[1]
    """)
    assert "--fallback" in outcome.stdout and outcome.stderr.count("it runs on LiteRT instead") == 1


@pytest.mark.skipif(os.name == "nt", reason="its commands are scripts with a #!")
def test_the_launcher_starts_a_command_from_the_path(tmp_path, monkeypatch):
    program = PRELUDE + "import onnxruntime\ncheck(onnxruntime.InferenceSession('model.onnx'))\nprint(sys.argv)"
    scripts = {"shims/tool": "#!/bin/sh", "shims/other": "#!/bin/sh", "bin/tool": f"#!{sys.executable}{program}"}
    for name, text in scripts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    os.mkdir("tool")  # a folder of that name is no program
    monkeypatch.setenv("PATH", f"{tmp_path / 'shims'}{os.pathsep}{tmp_path / 'bin'}")
    outcome = python("-m", "neurun_py.compat", "--config", REFERENCE, "tool", "--fallback", "x")
    assert outcome.stdout.strip() == str([str(tmp_path / "bin" / "tool"), "--fallback", "x"]), outcome.stderr
    outcome = python("-m", "neurun_py.compat", "other")
    assert outcome.returncode == 2 and "other is not a Python program" in outcome.stderr


def test_the_tools_of_onnx_runtime_keep_working():
    code = """
        import numpy as np, onnx
        from onnxruntime.quantization import CalibrationDataReader, quant_pre_process, quantize_dynamic, quantize_static

        class Reader(CalibrationDataReader):
            feeds = [{"x": np.load("x.npy")}]
            def get_next(self):
                return self.feeds.pop() if self.feeds else None

        quant_pre_process(onnx.load("model.onnx"), "folded.onnx", skip_symbolic_shape=True)
        quantize_static("folded.onnx", "static.onnx", Reader())
        quantize_dynamic("folded.onnx", "dynamic.onnx")
    """
    made = []
    for launcher in ([], ["-m", "neurun_py.compat", "--config", REFERENCE]):
        run(code, *launcher)
        assert [node.op_type for node in onnx.load("folded.onnx").graph.node] == ["Conv"]
        made.append([run_onnxruntime(name, X) for name in ("static.onnx", "dynamic.onnx")])
        for name in ("folded", "static", "dynamic"):
            os.remove(f"{name}.onnx")
    assert_close(*made)


def test_spawned_workers_follow():
    run(
        """
        import multiprocessing
        from onnxruntime import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

        def work(path):
            check(InferenceSession(path))

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(work, ["model.onnx"])
                try:
                    pool.apply(work, ["absent.onnx"])
                except NoSuchFile:
                    sys.exit(0)
            sys.exit("the error did not come back")
        """,
        *("-m", "neurun_py.compat", "--config", REFERENCE),
    )


def test_the_workers_of_joblib_and_of_a_fork_server_follow(tmp_path):
    pytest.importorskip("joblib")
    (tmp_path / "holder.py").write_text("import onnxruntime; session = onnxruntime.InferenceSession('model.onnx')")
    run("""
        import multiprocessing

        def work():
            import holder
            check(holder.session)

        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["holder"])  # as Python 3.14 does with the program itself
            import neurun_py.compat
            neurun_py.compat.install(REFERENCE)
            import joblib
            joblib.Parallel(2)([joblib.delayed(work)()])
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                pool.apply(work)
    """)


@pytest.mark.parametrize("target", [["folder/program.py"], ["-m", "folder.program"], ["folder"]])
def test_a_program_starts_and_ends_as_under_python_itself(target, tmp_path):
    (tmp_path / "folder").mkdir()
    code = """
        import atexit, pickle, sys
        print(__name__, __file__, __package__, __builtins__, sys.argv, sys.path[:2], "numpy" in sys.modules)
        class Mine: pass
        atexit.register(lambda: print(pickle.dumps(Mine), sys.argv))
        sys.exit(7)
    """
    for name in ("program.py", "__main__.py"):
        (tmp_path / "folder" / name).write_text(textwrap.dedent(code))
    words = [*target, "--config", "its own", "-m", "-h", "--", "x"]
    ours, plain = python("-m", "neurun_py.compat", *words), python(*words)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a program"),
        (["absent.py"], "absent.py: there is no such file"),
        (["-m", "absent"], "no module absent"),
        (["-m", "json.absent"], "no module json.absent"),
        (["--config", "absent.yaml", "x.py"], "absent.yaml"),
    ],
)
def test_a_wrong_command_line_gets_one_error(words, cause):
    outcome = python("-m", "neurun_py.compat", *words)
    assert outcome.returncode == 2 and cause in outcome.stderr and "Traceback" not in outcome.stderr
