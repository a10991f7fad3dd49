"""Traces the network's `encode` and `sample` into an ONNX graph, without its weights.

Tracing is slow, so each repeated part is traced once, between an Enter and a Leave marker: the first layer of
each stack, and one flow step of each expert. A Repeat marker represents each later layer. `onnx_graph`
replaces the markers with standard operators.
"""

import gc
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

from acot.checkpoints.tensor_io import build_meta_network
from acot.codec.codec import Codec
from acot.errors import AcotError
from acot.inference.onnx_sampler import GRAPH_INPUTS
from acot.inference.sampler import ActionArrays
from acot.kernels.torch_compat import flatten_tree, unflatten_tree
from acot.model import flow
from acot.model.backbone import NetworkInputs
from acot.model.network import ActionTensors, Network

MARKER_DOMAIN = "acot"  # The operator domain of Enter, Leave and Repeat
FLOW_MARKER = "flow"  # The name of a flow step's markers. Other markers have their layer's name.
WEIGHT_PREFIX = "network."  # Graph initializer name = this prefix + checkpoint tensor name


def trace_network(codec: Codec) -> ir.Model:
    network = build_meta_network(codec).requires_grad_(False)
    for name, layers in list(network.named_modules()):
        if name.endswith(".layers") and isinstance(layers, nn.ModuleList | nn.Sequential) and len(layers):
            traced_layer = _TracedLayer(layers[0], f"{name}.0")
            for index in range(1, len(layers)):
                layers[index] = _RepeatedLayer(traced_layer, f"{name}.{index}")
    example_inputs, dynamic_axes = _make_example_inputs(codec)
    with _configure_exporter():
        program = torch.onnx.export(
            _SamplingModule(network.to_empty(device="cpu")).eval(),  # Allocated, but never read or written
            example_inputs,
            input_names=GRAPH_INPUTS,
            output_names=ActionArrays._fields,
            dynamic_shapes={"arrays": dynamic_axes},
            opset_version=op.version,
            custom_translation_table={
                torch.ops.aten.scaled_dot_product_attention.default: _translate_attention,
                torch.ops.aten.rms_norm.default: _translate_rms_norm,
            },
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program
    return program.model


class _SamplingModule(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        *inputs, action_noise, reference_noise, request_indices, has_reference, prefix_mask, step_count = (
            arrays
        )

        def trace_step(velocity: flow.VelocityField, noise: Tensor, _: int, mask: Tensor | None) -> Tensor:
            sample, step = _insert_marker("Enter", FLOW_MARKER, [noise, step_count])
            sample = flow.apply_euler_step(velocity, sample, step, cast(int, step_count), mask)
            return _insert_marker("Leave", FLOW_MARKER, [sample])[0]

        context = self.network.encode(NetworkInputs(*inputs)).select_samples(request_indices)
        noise = ActionTensors(action_noise, reference_noise)
        outputs = self.network.sample(context, noise, has_reference, prefix_mask, integrate=trace_step)
        return outputs.actions, outputs.reference.clone()  # Without an EAR, the reference aliases an input.


class _TracedLayer:
    """Wraps a layer in Enter and Leave markers, and records the structure of its outputs."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        self.name = name
        layer.register_forward_pre_hook(self._mark_inputs, with_kwargs=True)
        layer.register_forward_hook(self._mark_outputs)

    def _mark_inputs(self, layer: nn.Module, *arguments: Any) -> Any:
        leaves, spec = flatten_tree(arguments)
        tensors = iter(_insert_marker("Enter", self.name, _flatten_tensors(arguments)))
        return unflatten_tree([next(tensors) if torch.is_tensor(leaf) else leaf for leaf in leaves], spec)

    def _mark_outputs(self, layer: nn.Module, arguments: Any, outputs: Any) -> Any:
        self.outputs, self.output_spec = flatten_tree(outputs)
        return unflatten_tree(_insert_marker("Leave", self.name, self.outputs), self.output_spec)


class _RepeatedLayer(nn.Module):
    """Emits a Repeat marker instead of tracing a layer."""

    def __init__(self, traced_layer: _TracedLayer, name: str) -> None:
        super().__init__()
        self.traced_layer, self.name = traced_layer, name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = _insert_marker(
            "Repeat", self.name, _flatten_tensors((args, kwargs)), output_templates=self.traced_layer.outputs
        )
        return unflatten_tree(outputs, self.traced_layer.output_spec)


def _flatten_tensors(arguments: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, flatten_tree(arguments)[0]))


def _insert_marker(
    kind: str, name: str, inputs: Sequence[Tensor], output_templates: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    return torch.onnx.ops.symbolic_multi_out(
        f"{MARKER_DOMAIN}::{kind}",
        inputs,
        {"name": name},
        dtypes=[tensor.dtype for tensor in output_templates or inputs],
        shapes=[tensor.shape for tensor in output_templates or inputs],
        version=1,
    )


def _make_example_inputs(codec: Codec) -> tuple[tuple[Tensor, ...], tuple[dict[int, Any] | None, ...]]:
    """Return tensors in the order of GRAPH_INPUTS, and their dynamic axes. Only shapes and dtypes matter."""
    model_config, dynamic = codec.model, torch.export.Dim.DYNAMIC
    camera_count = codec.camera_slots if model_config.keeps_padding else len(codec.slot_cameras)
    request_count, sample_count, prompt_length = 2, 3, 24
    image_dtype = getattr(torch, model_config.image_dtype)
    specs = [
        (
            image_dtype,
            (request_count, camera_count, model_config.image_size, model_config.image_size, 3),
            {0: dynamic},
        ),
        (torch.bool, (request_count, camera_count), {0: dynamic}),
        (torch.int64, (request_count, prompt_length), {0: dynamic, 1: dynamic}),
        (torch.bool, (request_count, prompt_length), {0: dynamic, 1: dynamic}),
        (torch.float32, (request_count, codec.state_width), {0: dynamic}),
        (torch.float32, (sample_count, model_config.action_horizon, codec.action_width), {0: dynamic}),
        (torch.float32, (sample_count, model_config.reference_horizon, codec.action_width), {0: dynamic}),
        (torch.int64, (sample_count,), {0: dynamic}),
        (torch.bool, (sample_count,), {0: dynamic}),
        (torch.bool, (sample_count, model_config.action_horizon), {0: dynamic}),
        (torch.int64, (), None),
    ]
    tensors = tuple(torch.zeros(shape, dtype=dtype) for dtype, shape, _ in specs)
    return tensors, tuple(axes for *_, axes in specs)


def _translate_attention(query: Any, key: Any, value: Any, attn_mask: Any = None) -> Any:
    """Omit the default translation's NaN check, because here every query attends to at least one key."""
    scale = op.Constant(value_float=query.shape[-1] ** -0.5)
    scores = op.Mul(op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2])), scale)
    if attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        attn_mask = op.Where(attn_mask, op.Constant(value_float=0.0), op.Constant(value_float=-torch.inf))
    if attn_mask is not None:
        scores = op.Add(scores, attn_mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)


def _translate_rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float = 0) -> Any:
    """Emit exactly the pattern that ONNX Runtime fuses into one kernel."""
    squares = op.ReduceMean(op.Pow(input, op.Constant(value_float=2.0)), op.Constant(value_ints=[-1]))
    normed = op.Div(input, op.Sqrt(op.Add(squares, op.Constant(value_float=eps))))
    return op.Mul(normed, op.Constant(value_floats=[1.0] * input.shape[-1]) if weight is None else weight)


@contextmanager
def _configure_exporter() -> Iterator[None]:
    """Disable garbage collection and the exporter's logs and warnings, and shorten its errors."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        stack.callback(gc.enable)
        gc.disable()
        try:
            yield
        except torch.onnx.OnnxExporterError as error:
            cause = " ".join(str(error.__cause__ or error).split())
            raise AcotError(
                f"torch {torch.__version__} cannot trace this network: {cause:.300}\n"
                "Install the versions in constraints.txt, or use --format safetensors."
            ) from error
