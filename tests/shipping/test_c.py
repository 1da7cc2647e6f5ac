"""Objects for C, built into programs that are run."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

import neurun_py
from support.commands import DIGITS, ROOT, neurun, refusal
from support.compare import assert_close, assert_equal
from support.decoders import MS
from support.onnx_builder import OnnxBuilder
from support.peers import random_feed, run_litert, run_onnxruntime
from support.platforms import classifier
from support.stored_models import dense, staged, summing

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="it needs a C compiler on Linux"
)

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-Wl,--fatal-warnings")
# Each buffer ends at a page that faults, so most are not aligned. The inputs come on stdin; the outputs go to stdout.
HARNESS = r"""
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static char *fenced(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    char *start = (char *)mmap(0, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    mprotect(start, room, PROT_READ | PROT_WRITE);
    memset(start, 0xFF, room);
    return start + room - size;
}

#define RUN(name, NAME, runs) { \
    void *in[NAME##_INPUT_COUNT], *out[NAME##_OUTPUT_COUNT], *workspace = fenced(name##_workspace_bytes() + 1); \
    for (int i = 0; i < NAME##_INPUT_COUNT; i++) { \
        in[i] = fenced(name##_input_bytes[i]); \
        if (name##_first_state[i]) memcpy(in[i], name##_first_state[i], name##_input_bytes[i]); \
        else if (fread(in[i], 1, name##_input_bytes[i], stdin) != name##_input_bytes[i]) return 99; \
    } \
    for (int i = 0; i < NAME##_OUTPUT_COUNT; i++) \
        out[i] = i < NAME##_OUTPUT_COUNT - NAME##_STATE_COUNT ? fenced(name##_output_bytes[i]) \
                                                              : in[i - NAME##_OUTPUT_COUNT + NAME##_INPUT_COUNT]; \
    for (int run = 0; run < runs; run++) { \
        int status = name##_run(workspace, (const void *const *)in, out); \
        if (status) return status; \
    } \
    for (int i = 0; i < NAME##_OUTPUT_COUNT - NAME##_STATE_COUNT; i++) \
        fwrite(out[i], 1, name##_output_bytes[i], stdout); \
}
"""


def built(folder, models, *options, runs=1, compiler="cc", flags=()):
    """One program that runs these models in turn."""
    for name, model in models.items():
        (folder / f"{name}.model").write_bytes(model)
        neurun("export-c", folder / f"{name}.model", "-o", folder / "out", "--name", name, *options)
    includes = "".join(f'#include "out/{name}.h"\n' for name in models)
    calls = "".join(f"RUN({name}, {name.upper()}, {runs})" for name in models)
    (folder / "main.c").write_text(f"{HARNESS}{includes}int main(void) {{ {calls} return 0; }}\n")
    objects = [f"out/{name}.o" for name in models]
    subprocess.run([compiler, *STRICT, *flags, "main.c", *objects, "-o", "main"], cwd=folder, check=True)
    return folder / "main"


def results_of(command, feeds, expected):
    """Arrays like the expected ones, from the program's output."""
    given = b"".join(array.tobytes() for feed in feeds for array in feed.values())
    output, results = subprocess.run(command, input=given, capture_output=True, check=True).stdout, []
    for like in (array for each in expected for array in each.values()):
        results.append(np.frombuffer(output[: like.nbytes], like.dtype).reshape(like.shape))
        output = output[like.nbytes :]
    assert not output
    return results, [array for each in expected for array in each.values()]


def test_two_models_in_one_program_give_the_bits_of_load(tmp_path):
    models = {"digits": DIGITS.read_bytes(), "small": classifier("int8")}
    sessions = [neurun_py.load(model, threads=1) for model in models.values()]
    feeds = [random_feed(session.inputs) for session in sessions]
    assert_equal(
        *results_of([built(tmp_path, models)], feeds, [s.run(x) for s, x in zip(sessions, feeds, strict=True)])
    )
    needed = subprocess.check_output(["nm", "--undefined-only", tmp_path / "out" / "digits.o"], text=True)
    assert needed.split() == ["U", "memcpy"]


def test_state_goes_in_and_out(tmp_path):
    program = built(tmp_path, {"sum": summing()}, runs=4)
    assert_equal(*results_of([program], [{"x": np.ones(3, "f")}], [{"y": np.float32([5, 6, 7])}]))


def test_a_failed_step_is_named_and_a_models_text_stays_in_its_comment(tmp_path):
    b = OnnxBuilder()
    y = b.Gather(b.Neg(b.input((4,), "*/ #error ??/\n\\")), b.input(np.int64([1, 7]), "/* index"))
    program = built(tmp_path, {"look": b.model(y).SerializeToString()})
    status = subprocess.run([program], input=b"".join(x.tobytes() for x in b.feed.values())).returncode
    assert f' *   {status}: node 1 (Gather "t1"): an index is out of range' in (tmp_path / "out" / "look.h").read_text()


def test_draws_without_a_seed_differ_from_process_to_process(tmp_path):
    b = OnnxBuilder()
    program = built(tmp_path, {"noise": b.model(b.Add(b.RandomUniformLike(x := b.input((8,))), x)).SerializeToString()})
    assert len({subprocess.check_output([program], input=bytes(32)) for _ in range(2)}) == 2


def test_what_c_cannot_hold_is_refused(tmp_path):
    dense(tmp_path / "open.onnx"), staged(tmp_path / "staged.onnx")
    for words, cause in [
        ([tmp_path / "open.onnx"], "has open dimensions"),
        ([tmp_path / "open.onnx", "--shape", "1..4x64"], "one shape, not a range"),
        ([tmp_path / "staged.onnx"], "depends on data"),
        ([DIGITS, "--name", "a-b"], "--name"),
        ([DIGITS, "--threads", 2], "one thread"),
        ([DIGITS, "--backend", "reference"], "needs Python"),
    ]:
        assert cause in refusal("export-c", *words, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_sample(tmp_path):
    outcome = subprocess.run(["sh", ROOT / "samples" / "deploy" / "c.sh", tmp_path], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome
    assert "It is a 7" in outcome.stdout


on_arm = pytest.mark.skipif(
    platform.machine() == "aarch64" or not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64-static"))),
    reason="it needs QEMU and gcc for Arm, on another processor",
)


@on_arm
def test_a_model_for_arm_under_qemu(tmp_path):
    model = classifier("int8")
    program = built(
        tmp_path, {"small": model}, "--target", "armv8.2-a", compiler="aarch64-linux-gnu-gcc", flags=["-static"]
    )
    feed = random_feed(neurun_py.load(model, {"backends": ["reference"]}).inputs)
    assert_close(
        *results_of(["qemu-aarch64-static", "-cpu", "neoverse-n1", program], [feed], [run_litert(model, feed)])
    )


def integer_products():
    """One of each kind, with rows that leave the last pair and the last tile part full."""
    b, rng = OnnxBuilder(), np.random.default_rng(0)
    x, image, unit = b.input((13, 128)), b.input(b.noise(1, 5, 7, 3, dtype=np.uint8)), np.float32(0.01)
    levels, scales = rng.integers(0, 256, (20, 4, 16), np.uint8), b.noise(80) / 8
    filters = b.noise(22, 5, 3, 2, dtype=np.uint8)
    return b, [
        b.MatMul(x, b.noise(128, 70)),
        b.node(MS + "MatMulNBits", x, levels, scales, K=128, N=20, bits=4, block_size=32, accuracy_level=4),
        b.node(MS + "DynamicQuantizeMatMul", b.input((1, 40)), b.noise(40, 37, dtype=np.int8) // 2, unit),
        b.node(MS + "DynamicQuantizeMatMul", x, b.noise(128, 37, dtype=np.int8) // 2, unit),
        b.ConvInteger(image, filters, np.uint8(9), np.uint8(77)),
    ]


@on_arm
def test_integer_products_with_i8mm_under_qemu(tmp_path):
    (b, outputs), small = integer_products(), classifier("int8")
    (tmp_path / "int8.yaml").write_text("precision: int8")
    models = {"products": b.model(*outputs).SerializeToString(), "small": small}
    options = "--target", "armv8.6-a", "--config", tmp_path / "int8.yaml"
    program = built(tmp_path, models, *options, compiler="aarch64-linux-gnu-gcc", flags=["-static"])
    assert "smmla" in subprocess.check_output(["aarch64-linux-gnu-objdump", "-D", program], text=True)
    feed = random_feed(neurun_py.load(small, {"backends": ["reference"]}).inputs)
    peers = [run_onnxruntime(models["products"], b.feed), run_litert(small, feed)]
    actual, expected = results_of(["qemu-aarch64-static", "-cpu", "max", program], [b.feed, feed], peers)
    assert_close(actual[:2], expected[:2], 0.02)
    assert_close(actual[2:], expected[2:], 1e-6)
