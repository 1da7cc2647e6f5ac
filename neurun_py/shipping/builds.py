"""One build of a compiled model: every plan that its ranges need, for this process's target."""

import itertools
import logging
from typing import Any

import numpy as np

from neurun_py.compiler.linking import compile_together
from neurun_py.compiler.stages import CompiledStage
from neurun_py.dump.report import verbose
from neurun_py.errors import ConfigError, printable
from neurun_py.executable import encoding
from neurun_py.executable.records import Code, Executable, Lazy
from neurun_py.executable.shipped import Build
from neurun_py.runtime.cores import default_threads
from neurun_py.runtime.plans import Example
from neurun_py.session.catalog import key_of
from neurun_py.session.ranges import at_end, bounds_of
from neurun_py.session.warming import Coverage
from neurun_py.shipping.orders import Order
from neurun_py.shipping.recording import RecordingCatalog, check_compiled, check_values_matter, compiler_for, loaded_for

logger = logging.getLogger("neurun_py.compile")

# A plan's cuts suit one count of threads best. Any other count takes the plan for the next one up.
THREAD_COUNTS = (1, 2, 4, 8)


def make(order: Order) -> list[Any]:
    compiler, catalogs, warned = compiler_for(order, 1), {}, set[str]()
    for threads in [compiler.config.threads] if compiler.config.threads else THREAD_COUNTS:
        logger.info("planning for %d thread%s", threads, "s" * (threads > 1))
        catalog = catalogs[threads] = RecordingCatalog(compiler.for_threads(threads), warned)
        loaded, ranges = loaded_for(order, catalog)
        coverage = Coverage(loaded, loaded.checker.values(order.values, at_end(ranges, 0)))
        coverage.cover(ranges)
        if names := sorted(map(printable, coverage.needs_values)):
            raise ConfigError(
                f'{catalog.origin}: each value of "{names[0]}" needs a plan; give one as --input {names[0]}=VALUE'
            )
        assert coverage.example
        chosen = loaded.plans.choose(coverage.example)
        loaded.sections_for(chosen.example.feed())  # those that `lir` shows before any run
        for _, compiled in itertools.chain(*catalog.recorded.values()):
            check_compiled(compiled)

    interface = loaded.interface._replace(
        bounds={name: tuple(map(bounds_of, shape)) for name, shape in ranges.items()},
        overridable=(),
        example=_with_arrays(chosen.example),
    )
    check_values_matter(order, catalog)
    facts = catalog.facts | {key_of("interface", loaded.variant): interface}
    pairs = [pair for each in catalogs.values() for pair in itertools.chain(*each.recorded.values())]
    compile_together([executable for executable, _ in pairs], default_threads())
    codes = iter(_merged([executable.code.get() for executable, _ in pairs]))
    executables = {
        threads: {
            key: tuple((executable.range, _shipped(executable, compiled, next(codes))) for executable, compiled in made)
            for key, made in each.recorded.items()
        }
        for threads, each in catalogs.items()
    }
    build = Build(loaded.shapes, loaded.variant.outputs, compiler.config.threads, facts, executables)  # type: ignore[arg-type]
    return encoding.encode(build, merges=True)


def _with_arrays(example: Example) -> dict[str, Any]:
    feed = example.feed()
    return {name: feed[name] if name in example.values else shape for name, shape, _ in example.types}


def _shipped(executable: Executable, compiled: CompiledStage, code: Code) -> Lazy[Executable]:
    assert executable.report
    trace = compiled.range.trace
    sizes = [trace.examples[number] for number in trace.inputs.values()]
    # The file may lie anywhere later.
    explained = verbose(compiled, sizes).replace(f"{compiled.program.plan.graph.origin}: ", "")
    report = executable.report.get()._replace(explained=explained)
    return Lazy(lambda: executable._replace(code=Lazy(lambda: code), report=Lazy(lambda: report)))


def _merged(codes: list[Code]) -> list[Code]:
    """The same, with one content that holds each kernel once."""
    content, starts, moved = bytearray(), dict[bytes, int](), []
    for code in codes:
        entries = sorted({*code.kernels, code.run, code.help, code.evaluate} - {None})  # type: ignore[type-var]
        offsets: dict[Any, Any] = {None: None}
        for start, stop in itertools.pairwise([*entries, len(code.content)]):
            kernel = code.content[start:stop].tobytes()
            if kernel not in starts:
                starts[kernel] = len(content)
                content += kernel
            offsets[start] = starts[kernel]
        moved.append((tuple(map(offsets.get, code.kernels)), *map(offsets.get, (code.run, code.help, code.evaluate))))
    shared = np.frombuffer(content, np.uint8)
    return [Code(code.needs, shared, *offsets) for code, offsets in zip(codes, moved, strict=True)]  # type: ignore[arg-type]
