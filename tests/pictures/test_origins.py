"""A node's module, line and layout survive partitioning and differentiation."""

from parcomp.ir.graph import packet
from parcomp.ir.layout import PARTIAL, WHOLE, Rows
from parcomp.ir.operators import ops
from parcomp.ir.program import span
from tests.lowering import layer


def test_a_joint_graph_knows_its_modules_and_lines(llama):
    segment = layer(llama[1].schedule)
    calls = [node for node in segment.graph.nodes if node.op == "call_function"]
    assert all(node.meta["module"].startswith("model.layers.0") for node in calls)
    assert all("modeling_llama.py" in node.meta["line"] for node in calls)
    for weight, grad in segment.weight_grads.items():
        first, *others = (f"model.layers.0.{name}" for name in span(weight).names)
        # Merged projections belong to their parent.
        assert grad.meta["module"] == first.rsplit(".", 2 if others else 1)[0]


def test_a_joint_graph_knows_its_layouts(llama):
    segment = layer(llama[1].schedule)

    def layouts(op):
        return [x.meta["layout"] for x in segment.graph.nodes if packet(x) is op]

    qkv, out, gate_up, down = layouts(ops.linear)
    assert (qkv.dim, out, gate_up.dim, down) == (2, PARTIAL, 2, PARTIAL)
    assert set(layouts(ops.all_gather)) == {WHOLE}
    assert set(layouts(ops.reduce_scatter)) == {Rows(2)}
    assert segment.cotangents[0].meta["layout"] == segment.input_grads[0].meta["layout"] == Rows(2)
    # The gradient of a whole value is partial, and that of a split one is split alike.
    assert layouts(ops.linear_input_grad)[1::2] == [PARTIAL, PARTIAL]
    for weight, grad in segment.weight_grads.items():
        assert grad.meta["layout"] == (span(weight).split or PARTIAL)
