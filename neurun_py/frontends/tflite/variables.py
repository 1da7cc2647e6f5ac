"""Which operators of a file read or write its resource variables, and what those are called."""

from collections.abc import Container, Iterable, Iterator

from neurun_py.frontends.tflite.file import File, FileOperator, Subgraph
from neurun_py.ir import TensorType

READS, WRITES = frozenset({"READ_VARIABLE"}), frozenset({"ASSIGN_VARIABLE"})
# With a seed, each such operator reads and writes a variable of its own: its place in its sequence.
DRAWS = frozenset({"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"})


def reached(
    file: File, subgraph: Subgraph, operators: Iterable[FileOperator]
) -> Iterator[tuple[Subgraph, FileOperator]]:
    """These operators, and then those of the subgraphs that they call."""
    pending, seen = [(subgraph, operator) for operator in operators], set()
    for owner, operator in pending:
        yield owner, operator
        for key, index in operator.options.items():
            if key.endswith("SubgraphIndex") and index not in seen and 0 <= index < len(file.subgraphs):
                seen.add(index)
                pending += [(file.subgraphs[index], inner) for inner in file.subgraphs[index].operators]


def reaches(file: File, subgraph: Subgraph, operators: Iterable[FileOperator], kinds: Container[str]) -> bool:
    return any(operator.key in kinds for _, operator in reached(file, subgraph, operators))


def name_of(file: File, handle: FileOperator) -> str:
    """The variable that a VAR_HANDLE stands for, under a name that no tensor of the file has."""
    container, shared_name = (handle.options.get(key, b"") for key in ("container", "sharedName"))
    name = f"variable {repr(shared_name)[1:]}" + (f" of {repr(container)[1:]}" if container else "")
    while name in file.tensor_names:
        name += "#"
    return name


def seeds_of(operator: FileOperator) -> list[int]:
    """LiteRT keeps 32 bits of each, with a sign."""
    return [(operator.options.get(name, 0) + (1 << 31)) % (1 << 32) - (1 << 31) for name in ("seed", "seed2")]


def generator_of(file: File, owner: Subgraph, operator: FileOperator) -> str | None:
    """The variable of an operator that draws from a seed."""
    if operator.key not in DRAWS or not any(seeds_of(operator)):
        return None
    number = next(index for index, subgraph in enumerate(file.subgraphs) if subgraph is owner)
    return f"\0generator {number}.{operator.index}"


def generators(file: File, subgraph: Subgraph, operators: Iterable[FileOperator]) -> list[str]:
    return [name for each in reached(file, subgraph, operators) if (name := generator_of(file, *each))]


def resource_variables(
    file: File, subgraph: Subgraph, operators: Iterable[FileOperator]
) -> dict[str, TensorType | None]:
    """The variables that these operators may use, each with the type as which it is read."""
    names: dict[tuple[int, int], str] = {}
    found: dict[str, TensorType | None] = {}
    for owner, operator in reached(file, subgraph, operators):
        if operator.key == "VAR_HANDLE" and operator.outputs:
            name = names[id(owner), operator.outputs[0]] = name_of(file, operator)
            found.setdefault(name, None)
        elif operator.key in READS and operator.inputs and operator.outputs:
            handle = id(owner), operator.inputs[0]
            if handle in names:
                found[names[handle]] = owner.tensors[operator.outputs[0]].type
    return found


def initialisers(file: File, subgraph: Subgraph) -> list[FileOperator]:
    """The CALL_ONCE operators that come before any use of a variable, and so may run ahead of the first run."""
    found = []
    for operator in subgraph.operators:
        if operator.key == "CALL_ONCE":
            found.append(operator)
        elif reaches(file, subgraph, [operator], READS | WRITES):
            break
    return found
