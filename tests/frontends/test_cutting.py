"""Plans are cached by the index of an inner model, so a stage must be cut alike in every process."""

import os
import subprocess
import sys

from support.onnx_builder import OnnxBuilder

LIST_PARTS = """if True:
    import sys
    from neurun_py import frontends

    model = frontends.read(sys.argv[1])
    state = model.initial_state({})
    shapes = {"x": (int(sys.argv[2]),), **dict.fromkeys(state, ())}
    stage = model.with_state(state).first_stage(frontends.Binding(shapes))
    print(list(stage.graph.outputs), stage.controls, stage.rest)
    for part in stage.inner:
        print([spec.name for spec in (*part.inputs, *part.outputs)])
"""


def test_a_stage_is_cut_alike_whatever_the_hashes_and_sizes(tmp_path):
    b = OnnxBuilder()
    x = b.input((100,), "x", declared=["n"])
    terms = [b.Add(x, float(number)) for number in range(6)]

    def noisy_sum(graph):
        return graph.Sum(*terms, *[graph.RandomUniformLike(x, seed=float(seed)) for seed in range(4)])

    then, otherwise = OnnxBuilder(prefix="then"), OnnxBuilder(prefix="else")
    branches = {"then_branch": then.graph(noisy_sum(then)), "else_branch": otherwise.graph(noisy_sum(otherwise))}
    chosen = b.If(b.Greater(b.ReduceSum(x, keepdims=0), 0.0), **branches)
    y = b.Sum(*terms, *[b.RandomNormalLike(chosen, seed=float(seed)) for seed in range(4)])
    path = tmp_path / "model.onnx"
    path.write_bytes(b.model(y).SerializeToString())

    first, second = (
        subprocess.check_output([sys.executable, "-c", LIST_PARTS, path, n], env=os.environ | {"PYTHONHASHSEED": n})
        for n in ("100", "200")
    )
    assert first == second and len(first.splitlines()) == 4
