"""A process that loads a model and gives its first result: python first_result.py WAY MODEL THREADS < pickled feed

It prints its peak memory, and stays until its input ends. It imports no more than a user's program would.
"""

import pickle
import sys

import numpy as np


def with_session(session, feed):
    if not any(x.name.startswith("past") for x in session.inputs):
        return session.run(feed)
    stream = session.stream()
    return stream.run(np.array([[stream.run(feed["input_ids"])["logits"][0, -1].argmax()]]))


def with_inference_session(module, path, threads, feed):
    options = module.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = module.InferenceSession(path, options, ["CPUExecutionProvider"])
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]
    if not pasts:
        return session.run(None, feed)
    names = ["logits", *[x.name.replace("past_key_values", "present") for x in pasts]]
    caches, ids, total = [np.zeros((1, x.shape[1], 0, x.shape[3]), "f") for x in pasts], feed["input_ids"], 0
    for _ in range(2):
        total += ids.size
        given = {x.name: cache for x, cache in zip(pasts, caches, strict=True)}
        logits, *caches = session.run(names, {"input_ids": ids, "attention_mask": np.ones((1, total), int), **given})
        ids = np.array([[logits[0, -1].argmax()]])
    return ids


def with_interpreter(module, path, threads, feed):
    interpreter = module.Interpreter(path, num_threads=threads)
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], feed[details["name"]])
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def first_result(way, path, threads, feed):
    is_onnx = path.endswith(".onnx")
    if way in ("load", "compiled"):
        import neurun_py

        load = neurun_py.load if way == "load" else neurun_py.load_compiled
        return with_session(session := load(path, threads=threads), feed), session
    if way == "executorch":
        import torch
        from executorch.runtime import Runtime

        torch.set_num_threads(threads)
        return Runtime.get().load_program(path).load_method("forward").execute([*map(torch.from_numpy, feed.values())])
    if way == "adapter":
        import neurun_py.compat as module
    elif is_onnx:
        import onnxruntime as module
    else:
        import ai_edge_litert.interpreter as module
    return (with_inference_session if is_onnx else with_interpreter)(module, path, threads, feed)


if __name__ == "__main__":
    kept = first_result(sys.argv[1], sys.argv[2], int(sys.argv[3]), pickle.load(sys.stdin.buffer))
    with open("/proc/self/status") as status:  # `ru_maxrss` would carry over the parent's
        print(next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM")), flush=True)
    sys.stdin.buffer.read()
