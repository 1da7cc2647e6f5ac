"""All that a model needs and we lack, gathered into one error."""

from collections.abc import Container, Iterable

from neurun_py.errors import UnsupportedError, printable
from neurun_py.frontends.tflite.file import ABSENT, File, FileOperator, Subgraph

_DATA_DEPENDENT = {
    "WHERE",
    "UNIQUE",
    "NON_MAX_SUPPRESSION_V4",
    "NON_MAX_SUPPRESSION_V5",
    "SEGMENT_SUM",
    "SKIP_GRAM",
    "EMBEDDING_LOOKUP_SPARSE",
}
PLACES_SHOWN = 3


def cut_advice(names: Iterable[str]) -> str:
    quoted = ", ".join(f'"{printable(name)}"' for name in names)
    return f"outputs=[{quoted}] cuts the graph before it"


class Lacks:
    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._places: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, what: str, place: str) -> None:
        if what:
            self._places.setdefault(what, {})[place] = None

    def survey(self, file: File, main: Subgraph, operators: Iterable[FileOperator], known: Container[str]) -> None:
        """Add the operators and tensor types that we lack, in the subgraphs that these operators call too."""
        pending = [(main, operator, f"node {operator.index}") for operator in operators]
        seen = set()
        for subgraph, operator, place in pending:
            tensors = [subgraph.tensors[index] for index in operator.inputs if index != ABSENT]
            if operator.kind in _DATA_DEPENDENT and not operator.is_custom:
                advice = cut_advice(tensor.name for tensor in tensors if not tensor.stored.size)
                self.add(f"{operator.kind}, whose result has a shape that depends on data; {advice}", place)
            elif operator.key not in known:
                self.add(f"the {'custom ' if operator.is_custom else ''}operator {printable(operator.kind)}", place)
            for tensor in (*tensors, *[subgraph.tensors[index] for index in operator.outputs]):
                self.add(tensor.lack, place)
            for key, index in operator.options.items():
                if key.endswith("SubgraphIndex") and index not in seen and 0 <= index < len(file.subgraphs):
                    seen.add(index)
                    pending += [(file.subgraphs[index], inner, place) for inner in file.subgraphs[index].operators]

    def raise_any(self) -> None:
        if self._places:
            lacks = "; ".join(f"{what} ({_listed(list(places))})" for what, places in self._places.items())
            raise UnsupportedError(f"{self._origin}: it needs what neurun-py lacks: {lacks}")


def _listed(places: list[str]) -> str:
    more = len(places) - PLACES_SHOWN
    return ", ".join(places[:PLACES_SHOWN]) + (f" and {more} more" if more > 0 else "")
