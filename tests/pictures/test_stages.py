"""Snapshots show each pass's own result, and the last one is what runs."""

import ast

from parcomp.ir.program import Placement
from parcomp.ir.schedule import Phase


def first_layer(stages, name):
    return next(snapshot for snapshot in stages.passes[name] if snapshot.layers)


def test_a_later_pass_does_not_change_an_earlier_snapshot(llama):
    stages = llama[0]
    operators = {name: [box.operator for box in first_layer(stages, name).boxes] for name in stages.passes}
    assert "rsqrt" in operators["fold"] and "rsqrt" not in operators["fuse"]
    assert "all_gather" in operators["partition"] and "all_gather" not in operators["fuse"]
    assert (operators["partition"].count("linear"), operators["merge"].count("linear")) == (7, 4)
    assert operators["differentiate"].count("linear_weight_grad") == 4
    assert operators["place"] != operators["overlap"]


def test_placement_divides_a_layer_into_variants(llama):
    stages = llama[0]
    assert first_layer(stages, "differentiate").layers == ("model.layers.0", "model.layers.1")
    first, second = (
        {x.name: x.placement for box in snapshot.boxes for x in box.results}
        for snapshot in stages.passes["place"]
        if snapshot.layers
    )
    assert (first["hidden"], second["hidden"]) == (Placement.OFFLOAD, Placement.KEEP)
    assert (first["q"], first["gated"], first["down_proj"]) == (Placement.KEEP, Placement.RECOMPUTE, None)


def test_the_last_snapshots_have_the_generated_codes_names_and_edges(llama):
    stages, _, source = llama
    functions = {x.name: x for x in ast.parse(source).body if isinstance(x, ast.FunctionDef)}

    def names(node):
        return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}

    for snapshot in stages.passes["reuse"]:
        for phase in Phase:
            body = functions[f"{snapshot.name}_{phase.value}"].body
            reads = {
                name: names(x.value)
                for x in body
                if isinstance(x, ast.Assign)
                for name in names(x.targets[0])
            }
            drawn = {x.name for box in snapshot.boxes for x in box.results}
            assert reads.keys() - {"_"} <= drawn
            for box in snapshot.boxes:
                for result in (
                    x for x in box.results if box.phase is phase and box.reads and x.name in reads
                ):
                    edges = {snapshot.boxes[index].results[which].name for index, which in box.reads}
                    assert edges == reads[result.name] & drawn
