"""Reads ONNX Runtime's own option classes, which have no getters for most of what is added to them.

A name that is added twice is refused, which tells whether the options hold it. A model of a few Identity nodes then
gives the values. The caller's model never runs on ONNX Runtime.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neurun_py.compat.environment import PROVIDER

if TYPE_CHECKING:
    import onnx

_NATIVE = "onnxruntime.capi.onnxruntime_pybind11_state"
_PYTHON = "onnxruntime.capi.onnxruntime_inference_collection"
_LOCK = threading.Lock()

# Entries cannot be listed, only asked for. These are the keys that affect a run on ONNX Runtime's CPU provider.
_SESSION_KEYS = {
    "session": """allow_released_opsets_only collect_node_memory_stats_to_file debug_layout_transformation
        disable_aot_function_inlining disable_cpu_ep_fallback disable_double_qdq_remover disable_prepacking
        disable_qdq_constant_folding disable_quant_qdq dynamic_block_base enable_dq_matmulnbits_fusion
        enable_quant_qdq_cleanup force_spinning_stop gqa_value_layout graph_optimizations_loop_level
        inter_op.allow_spinning inter_op.spin_backoff_max inter_op.spin_duration_us intra_op.allow_spinning
        intra_op.spin_backoff_max intra_op.spin_duration_us intra_op_thread_affinities load_model_format
        max_shape_override model_external_initializers_file_folder_path optimized_model_external_initializers_file_name
        optimized_model_external_initializers_min_size_in_bytes qdq_matmulnbits_accuracy_level
        qdq_matmulnbits_block_size qdqisint8allowed save_external_prepacked_constant_initializers save_model_format
        set_denormal_as_zero strict_shape_type_inference use_device_allocator_for_initializers use_env_allocators
        use_ort_model_bytes_directly use_ort_model_bytes_for_initializers x64quantprecision""",
    "optimization": """constant_folding_max_output_size_in_bytes disable_specified_optimizers
        enable_cast_chain_elimination enable_gelu_approximation minimal_build_optimizations""",
    "mlas": "disable_kleidiai enable_gemm_fastmath_arm64_bfloat16 qnbit.force_fp32 use_lut_gemm",
    "ep": "context_embed_mode context_enable context_file_path",
}
_RUN_KEYS = ["disable_synchronize_execution_providers", "gpu_graph_id", "memory.enable_memory_arena_shrinkage"]


def is_native(options: Any) -> bool:
    return any(cls.__module__ == _NATIVE for cls in type(options).__mro__)


def entries(options: Any) -> dict[str, str]:
    """Those of session or run options."""
    if hasattr(options, "get_run_config_entry"):
        get, keys = options.get_run_config_entry, _RUN_KEYS
    else:
        get = options.get_session_config_entry
        keys = [f"{group}.{name}" for group, names in _SESSION_KEYS.items() for name in names.split()]
    found = {}
    for key in keys:
        with contextlib.suppress(RuntimeError):
            found[key] = get(key)
    return found


def overrides(
    options: Any, dims: Sequence[Mapping[str, str]], weights: Mapping[str, "onnx.TensorProto"]
) -> tuple[list[int | None], dict[str, np.ndarray]]:
    """The extent that the options give each open dimension, and the arrays that they give for some of the `weights`.

    A dimension is given by its `dim_param` or its `denotation`.
    """
    from onnx import TensorProto, helper

    replaced = list(_replaced(options, weights))
    names = [tensor.name for tensor in replaced]
    unused = "x" * (1 + max(map(len, names), default=0))
    shaped = helper.make_tensor_value_info(unused, TensorProto.FLOAT, [])
    for dim in dims:
        shaped.type.tensor_type.shape.dim.add(**dim)
    results = [f"{unused}{number}" for number in range(len(names))]
    nodes = [helper.make_node("Identity", [name], [result]) for name, result in zip(names, results, strict=True)]
    outputs = [shaped, *map(helper.make_empty_tensor_value_info, results)]
    # An initializer that is an input too is no constant, so the optimiser leaves it to be replaced.
    inputs = [shaped, *(helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in replaced)]
    session = _opened(_quiet_copy(options), helper.make_graph(nodes, "options", inputs, outputs, replaced))
    session.initialize_session([PROVIDER], [{}], set())
    extents = [extent if isinstance(extent, int) else None for extent in session.inputs_meta[0].shape]
    return extents, dict(zip(names, session.run(results, {}, None) if results else (), strict=True))


def _replaced(options: Any, weights: Mapping[str, "onnx.TensorProto"]) -> Iterator["onnx.TensorProto"]:
    """A tensor to stand in for each of the weights that the options replace."""
    from onnx import TensorProto, helper, numpy_helper

    value = sys.modules[_PYTHON].OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    copy = _quiet_copy(options)

    @functools.cache
    def holds_file(name: str) -> bool:
        return _is_refused(copy.add_external_initializers_from_files_in_memory, [name], [b"0"], [1])

    for name, tensor in weights.items():
        files = [entry.value for entry in tensor.external_data if entry.key == "location"]
        if _is_refused(copy.add_external_initializers, [name], [value]):
            stand_in = TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type)
            stand_in.data_location = TensorProto.EXTERNAL
            stand_in.external_data.add(key="location", value="absent")
            yield stand_in
        elif _is_refused(copy.add_initializer, name, value):
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            yield numpy_helper.from_array(np.zeros(tensor.dims, dtype), name)
        elif any(map(holds_file, files)):
            yield tensor


def _is_refused(add: Callable[..., None], *arguments: Any) -> bool:
    try:
        add(*arguments)
    except RuntimeError:
        return True
    return False


def _quiet_copy(options: Any) -> Any:
    """Only a session can copy options. The copy writes no file and starts no thread."""
    from onnx import helper

    # A session opens its profile as soon as it is made.
    with _LOCK:
        is_profiling, options.enable_profiling = options.enable_profiling, False
        try:
            copy = _opened(options, helper.make_graph([], "empty", [], [])).session_options
        finally:
            options.enable_profiling = is_profiling
    copy.optimized_model_filepath, copy.intra_op_num_threads, copy.log_severity_level = "", 1, 4
    copy.graph_optimization_level = sys.modules[_NATIVE].GraphOptimizationLevel.ORT_ENABLE_BASIC
    return copy


def _opened(options: Any, graph: "onnx.GraphProto") -> Any:
    """A session that is not initialised yet."""
    from onnx import helper

    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return sys.modules[_NATIVE].InferenceSession(options, model.SerializeToString(), False, False)
