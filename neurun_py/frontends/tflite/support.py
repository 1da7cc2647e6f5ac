"""Finds the operators and tensor types of a file that neurun-py lacks."""

from collections.abc import Container, Iterable

from neurun_py.errors import printable
from neurun_py.frontends.tflite.file import ABSENT, File, FileOperator, Subgraph
from neurun_py.frontends.tflite.variables import READS, WRITES
from neurun_py.frontends.unsupported import MissingFeatures, outputs_option

_DATA_DEPENDENT = {"SKIP_GRAM", "EMBEDDING_LOOKUP_SPARSE"}
_PASS_HANDLES_ON = {"VAR_HANDLE", "IF", "WHILE", "STABLEHLO_COMPOSITE"}
_TAKE_BLOCKS = {"FULLY_CONNECTED", "EMBEDDING_LOOKUP"}
PLACES_SHOWN = 3


def _cut_advice(subgraph: Subgraph, operator: FileOperator) -> str:
    tensors = [subgraph.tensors[index] for index in operator.inputs if index != ABSENT]
    return f"{outputs_option(tensor.name for tensor in tensors if not tensor.stored.size)} cuts the graph before it"


def describe_missing(feature: str, places: list[str]) -> str:
    more = f" and {len(places) - PLACES_SHOWN} more" if len(places) > PLACES_SHOWN else ""
    return f"{feature} ({', '.join(places[:PLACES_SHOWN])}{more})"


def survey(file: File, main: Subgraph, operators: Iterable[FileOperator], known: Container[str]) -> MissingFeatures:
    """What is missing for these operators and for the subgraphs that they call."""
    missing = MissingFeatures(file.origin, describe_missing)
    pending = [(main, operator, f"node {operator.index}") for operator in operators]
    seen = set()
    for subgraph, operator, place in pending:
        if operator.kind in _DATA_DEPENDENT and not operator.is_custom:
            advice = _cut_advice(subgraph, operator)
            missing.add(f"{operator.kind}, whose result has a shape that depends on data; {advice}", place)
        elif operator.key not in known:
            missing.add(f"the {'custom ' if operator.is_custom else ''}operator {printable(operator.kind)}", place)
        else:
            missing.add(operator.lack, place)
        for position, index in enumerate((*operator.inputs, *operator.outputs)):
            takes_handle = operator.key in _PASS_HANDLES_ON or (position == 0 and operator.key in READS | WRITES)
            if index == ABSENT or (takes_handle and subgraph.tensors[index].is_resource):
                continue
            tensor = subgraph.tensors[index]
            takes_blocks = position == 1 and operator.key in _TAKE_BLOCKS and tensor.blocks and tensor.stored.size
            missing.add(tensor.unknown_feature if takes_blocks else tensor.lack, place)
        for key, index in operator.options.items():
            if key.endswith("SubgraphIndex") and index not in seen and 0 <= index < len(file.subgraphs):
                seen.add(index)
                pending += [(file.subgraphs[index], inner, place) for inner in file.subgraphs[index].operators]
    return missing
