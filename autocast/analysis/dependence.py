from autocast.analysis import flow
from autocast.analysis import op_sets as operators
from autocast.data.random import InputHints
from autocast.ir.graph import Graph

shape_inputs = flow.shape_tensors


def input_hints(graph: Graph) -> InputHints:
    keeps = operators.MOVING - operators.LOOKUPS | operators.CASTS
    found = {}
    for name in graph.inputs:
        values = {name} | flow.outputs_of(flow.downstream(graph, [name], lambda node: node.op in keeps))
        rows = [
            graph.constants[node.inputs[0]].dims[node.attribute("axis", 0)]
            for value in values
            for node, position in graph.uses(value)
            if node.op == "Gather" and position == 1 and node.inputs[0] in graph.constants
        ]
        if rows:
            found[name] = min(rows)
    return InputHints(shape_inputs(graph), found)
