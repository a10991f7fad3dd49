"""Replaces the markers of a traced graph with standard ONNX operators, and writes it with its weights."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants

from acot.checkpoints.lazy_weights import LazyTensor, LazyWeights
from acot.checkpoints.manifest import ONNX_GRAPH_FILE, ONNX_WEIGHTS_FILE
from acot.interop.onnx_tracing import FLOW_MARKER, MARKER_DOMAIN, WEIGHT_PREFIX

ValueMap = dict[ir.Value | None, ir.Value | None]  # Original value -> replacement


def write_graph(directory: Path, model: ir.Model, weights: LazyWeights) -> None:
    """Only one weight is in memory at a time."""
    graph = model.graph
    # Make the weights graph inputs temporarily, so that the optimizer does not fold them as constants.
    traced_weights = {
        name: graph.initializers.pop(name)
        for name in list(graph.initializers)
        if name.startswith(WEIGHT_PREFIX)
    }
    for value in traced_weights.values():
        value.const_value = None
        graph.inputs.append(value)
    _optimize_graph(model)
    del graph.inputs[-len(traced_weights) :]

    placeholders = {
        name: traced_weights.get(WEIGHT_PREFIX + name) or _make_placeholder(name, weight)
        for name, weight in weights.items()
    }
    _expand_repeated_layers(graph, placeholders)
    _build_flow_loops(graph)
    del graph.opset_imports[MARKER_DOMAIN]
    passes.RemoveUnusedNodesPass()(model)
    for name, placeholder in placeholders.items():
        _bind_weight(graph, placeholder, name, weights[name])
    _strip_metadata(model)
    ir.save(model, directory / ONNX_GRAPH_FILE, external_data=ONNX_WEIGHTS_FILE)


def _optimize_graph(model: ir.Model) -> None:
    """Run onnxscript's optimizer without its rewriter, whose run time is quadratic in the node count."""
    passes.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)


def _make_placeholder(name: str, weight: LazyTensor) -> ir.Value:
    return ir.Value(name=name, shape=ir.Shape(weight.shape), type=ir.TensorType(ir.DataType.FLOAT))


def _find_markers(graph: ir.Graph, kind: str) -> list[tuple[str, ir.Node]]:
    markers = (node for node in graph if (node.domain, node.op_type) == (MARKER_DOMAIN, kind))
    return [(node.attributes["name"].as_string(), node) for node in markers]


def _expand_repeated_layers(graph: ir.Graph, placeholders: dict[str, ir.Value]) -> None:
    """Replace each Repeat with a copy of its stack's first layer, bound to the repeated layer's weights."""
    enter_nodes, leave_nodes, repeat_nodes = (
        dict(_find_markers(graph, kind)) for kind in ("Enter", "Leave", "Repeat")
    )
    for first_layer in [name for name in enter_nodes if name != FLOW_MARKER]:
        enter, leave = enter_nodes[first_layer], leave_nodes[first_layer]
        suffixes = [
            name.removeprefix(first_layer) for name in placeholders if name.startswith(f"{first_layer}.")
        ]
        layer_nodes = _find_nodes_between(
            graph,
            [*enter.outputs, *(placeholders[first_layer + suffix] for suffix in suffixes)],
            leave.inputs,
        )
        for name, repeat in repeat_nodes.items():
            if name.rpartition(".")[0] == first_layer.rpartition(".")[0]:
                value_map: ValueMap = {
                    placeholders[first_layer + suffix]: placeholders[name + suffix] for suffix in suffixes
                }
                value_map.update(zip(enter.outputs, repeat.inputs, strict=True))
                graph.insert_before(repeat, _copy_nodes(layer_nodes, value_map))
                _replace_node(repeat, [value_map[result] for result in leave.inputs])
        _replace_node(enter, enter.inputs)
        _replace_node(leave, leave.inputs)


def _build_flow_loops(graph: ir.Graph) -> None:
    """Make each flow step the body of a Loop. Loop-invariant nodes stay outside, and are computed once."""
    for (_, enter), (_, leave) in zip(
        _find_markers(graph, "Enter"), _find_markers(graph, "Leave"), strict=True
    ):
        (noise, step_count), (sample, step) = enter.inputs, enter.outputs
        value_map: ValueMap = {sample: _make_value_like(sample), step: _make_value_like(step)}
        nodes = _copy_nodes(_find_nodes_between(graph, enter.outputs, leave.inputs), value_map)
        condition = ir.Value(shape=ir.Shape([]), type=ir.TensorType(ir.DataType.BOOL))
        nodes.append(ir.Node("", "Identity", [condition], outputs=[_make_value_like(condition)]))
        inputs = [value_map[step], condition, value_map[sample]]
        outputs = [*nodes[-1].outputs, value_map[leave.inputs[0]]]
        body = ir.Graph(
            list(filter(None, inputs)), list(filter(None, outputs)), nodes=nodes, name="flow_step"
        )
        loop = ir.Node(
            "",
            "Loop",
            [step_count, None, noise],
            [ir.AttrGraph("body", body)],
            outputs=[_make_value_like(sample)],
        )
        graph.insert_before(leave, loop)
        _replace_node(leave, loop.outputs)


def _find_nodes_between(
    graph: ir.Graph, sources: Iterable[ir.Value], results: Sequence[ir.Value | None]
) -> list[ir.Node]:
    """Return the nodes that depend on `sources` and that `results` depend on, in topological order."""
    descendants, nodes = set(sources), []
    for node in graph:
        if not descendants.isdisjoint(node.inputs):
            descendants.update(node.outputs)
            nodes.append(node)
    ancestors, selected_nodes = set(results), []
    for node in reversed(nodes):
        if not ancestors.isdisjoint(node.outputs):
            ancestors.update(node.inputs)
            selected_nodes.append(node)
    return selected_nodes[::-1]


def _copy_nodes(nodes: Iterable[ir.Node], value_map: ValueMap) -> list[ir.Node]:
    """Copy `nodes` with inputs substituted by `value_map`, and add the copies' outputs to `value_map`."""
    copies = []
    for node in nodes:
        inputs = [value_map.get(value, value) for value in node.inputs]
        outputs = list(map(_make_value_like, node.outputs))
        copies.append(ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs))
        value_map.update(zip(node.outputs, outputs, strict=True))
    return copies


def _make_value_like(value: ir.Value) -> ir.Value:
    return ir.Value(shape=value.shape, type=value.type)


def _replace_node(node: ir.Node, results: Sequence[ir.Value | None]) -> None:
    assert node.graph is not None
    for old, new in zip(node.outputs, results, strict=True):
        assert new is not None
        if old.is_graph_output():
            node.graph.outputs[node.graph.outputs.index(old)] = new
            new.name = old.name
        old.replace_all_uses_with(new)
    node.graph.remove(node, safe=True)


def _bind_weight(graph: ir.Graph, placeholder: ir.Value, name: str, weight: LazyTensor) -> None:
    """Store a matrix transposed if its matmul transposes it. Otherwise the runtime would hold both copies."""
    transpose_nodes = [
        node for node in placeholder.consumers() if node.op_type == "Transpose" and len(weight.shape) == 2
    ]
    if transpose_nodes:
        transposed_weight = LazyTensor(weight.shape[::-1], lambda: weight.read().T)
        initializer = _register_initializer(
            graph, _make_placeholder(name, transposed_weight), f"{name}.T", transposed_weight
        )
        for node in transpose_nodes:
            _replace_node(node, [initializer])
    if placeholder.uses():
        _register_initializer(graph, placeholder, name, weight)


def _register_initializer(graph: ir.Graph, placeholder: ir.Value, name: str, weight: LazyTensor) -> ir.Value:
    def read_tensor() -> ir.Tensor:
        return ir.Tensor(weight.read().float().contiguous().numpy())

    placeholder.name = name
    placeholder.const_value = ir.LazyTensor(read_tensor, ir.DataType.FLOAT, ir.Shape(weight.shape), name=name)
    graph.register_initializer(placeholder)
    return placeholder


def _strip_metadata(model: ir.Model) -> None:
    """Give each internal value a short, unique name, and drop the metadata, which contains local paths."""
    for graph in model.graphs():
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.initializers.values()):
            value.metadata_props.clear()
    nodes = list(model.graph.all_nodes())
    internal_values = [value for body in model.graph.subgraphs() for value in body.inputs]
    for index, node in enumerate(nodes):
        node.name, node.doc_string = f"n{index}", None
        node.metadata_props.clear()
        internal_values += node.outputs
    for index, value in enumerate(internal_values):
        value.metadata_props.clear()
        if value not in model.graph.outputs:
            value.name = f"v{index}"
