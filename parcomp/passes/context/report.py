"""Says in a few lines what context parallelism split, and what it had to gather the tokens for."""

from collections import defaultdict

from torch.fx import Graph

from parcomp.ir.graph import packet, schema
from parcomp.ir.operators import ops
from parcomp.passes.partition.report import listed


def describe(graph: Graph, ranks: int) -> tuple[str, ...]:
    if not graph.find_nodes(op="call_function", target=ops.own_tokens.default):
        return (f"This call has no sequence to split, so each of {ranks} ranks computes all of it.",)
    modules: dict[str, list[str]] = defaultdict(list)
    for gather in graph.find_nodes(op="call_function", target=ops.gather_tokens.default):
        for reader in (x for x in gather.users if schema(x) and packet(x) is not ops.own_tokens):
            modules[str(packet(reader))].append(reader.meta.get("module") or "the model")
    return (
        f"Each of {ranks} ranks has two of a sequence's {2 * ranks} chunks.",
        *(f"{op} reads all tokens, gathered, in {listed(names)}" for op, names in modules.items()),
    )
