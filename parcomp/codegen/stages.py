"""Prints a pipelined call as one rank's module: its stages, and what runs once around the microbatches."""

from collections.abc import Iterator, Mapping, Sequence

from parcomp.codegen.driver import Driver
from parcomp.codegen.expressions import Printer
from parcomp.codegen.module import comments, function_names, header, segment_blocks
from parcomp.codegen.names import Scope, name_nodes, name_values
from parcomp.codegen.segments import annotate, pack
from parcomp.ir.graph import is_item, val
from parcomp.ir.launch import launches
from parcomp.ir.program import Program, Segment, Value
from parcomp.ir.sizes import Symbols, size
from parcomp.ir.stages import Staged, local_types


def emit_stages(staged: Staged, title: str, device_type: str) -> str:
    program, batches, schedules = staged.program, staged.batches, staged.schedules
    names, symbols = name_values(program), program.symbols
    offloads = any(schedule.offloads for schedule in schedules.values())
    own = f"This rank runs stage {' and '.join(map(str, schedules))}, once for each microbatch."
    account = (*batches.account(program), own)
    steps = [step for schedule in schedules.values() for step in schedule.program.steps]
    made, functions = segment_blocks(program, steps, names, function_names(program, steps))
    blocks = [header(program, title, device_type, offloads, account), *made]
    for stage, schedule in schedules.items():
        driver = Driver(schedule, names, functions)
        blocks.append("\n".join(driver.forward(f"forward_of_stage_{stage}")))
        if any(program.reached):
            blocks.append("\n".join(driver.backward(f"backward_of_stage_{stage}")))
    for segment, note in ((batches.before, "microbatches then take"), (batches.after, "their results give")):
        if segment is not None:
            lines = (
                *comments(f"For the whole batch, on every rank: what {note}."),
                *_function(segment, symbols),
            )
            blocks.append("\n".join(lines))
    blocks.append("\n".join(_types(staged, names)))
    return "\n\n\n".join(blocks) + "\n"


def numbers(staged: Staged) -> dict[Value, int]:
    """What the runtime calls the values that enter, leave or pass between stages."""
    program, sources = staged.program, (*staged.batches.sources, *staged.batches.early)
    found = {x: sources.index(x.source) for x in program.inputs}
    made = dict.fromkeys(
        (*_travelling(staged), *(x for s in staged.schedules.values() for x in s.program.outputs))
    )
    return found | {x: number for number, x in enumerate(made, len(sources))}


def _travelling(staged: Staged) -> Sequence[Value]:
    program: Program = staged.program
    results = *program.outputs, *(new for _, new in program.updates)
    return list(dict.fromkeys((*(x for values in staged.onward for x in values), *results)))


def _types(staged: Staged, names: Mapping[Value, str]) -> Iterator[str]:
    symbols, types, number = staged.program.symbols, local_types(staged.program), numbers(staged)
    yield "# Of the values that ranks send each other."
    yield f"def types({', '.join(symbols.names())}):"
    yield "    return {"
    for value in _travelling(staged):
        dims = (str(n) if isinstance(n := size(x), int) else symbols.source(n) for x in types[value].shape)
        yield annotate(f"        {number[value]}: ([{', '.join(dims)}], {types[value].dtype}),", names[value])
    yield "    }"


def _function(segment: Segment, symbols: Symbols) -> Iterator[str]:
    wanted = [x.meta["name"].rpartition(".")[2] for x in segment.inputs]
    scope = Scope(symbols.names())
    names = name_nodes(segment, wanted, ["result"] * len(segment.outputs), scope)
    printer = Printer(symbols, names)
    parameters = *(names[x] for x in segment.inputs), *symbols.names()
    yield f"def {segment.name}_microbatches({', '.join(parameters)}):"
    for launch in launches(segment, segment.forward):
        node, code = launch.node, printer.call(launch, {})
        if isinstance(val(node), tuple | list):
            used = {x.args[1]: names[x] for x in node.users if is_item(x)}
            code = f"{pack([used.get(i, '_') for i in range(len(val(node)))])} = {code}"
        elif val(node) is not None:
            code = f"{names[node]} = {code}"
        yield annotate(f"    {code}", printer.type_of(node))
    yield f"    return [{', '.join(names[x] for x in segment.outputs)}]"
