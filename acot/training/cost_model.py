"""Analytical estimates of the memory, FLOPs and time of a forward and backward pass.

Tracing a large model takes seconds for each candidate, and cannot show what the compiler will save.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from acot.model.network import Network
from acot.model.siglip import Siglip, SiglipLayer
from acot.training.batches import Batch
from acot.training.device_throughput import DeviceThroughput
from acot.training.layers import get_backward_layers, get_layers, is_trainable

MATMUL_EFFICIENCY = 0.75  # Relative to the throughput of one large matmul
KERNEL_SECONDS = 2.5e-6  # Minimum duration of a GPU kernel
DISPATCH_SECONDS = 1.6e-5  # Host time per operation, without a CUDA graph
CHECKPOINT_HOOK_SECONDS = 1e-3  # Host time in the saved-tensor hooks of a checkpointed layer
# Pairs of (eager, compiled)
FORWARD_KERNELS_PER_LAYER = (60, 24)
BYTES_MOVED_PER_SAVED_BYTE = (5, 2.5)  # In a forward pass
KERNELS_OUTSIDE_LAYERS = 600  # Forward and backward
BACKWARD_COST_FACTOR = 1.7  # Kernels and memory traffic, relative to the forward pass
BACKWARD_WORKING_SET = 0.8  # A layer's temporaries and gradients, relative to its saved activations
IMAGE_BYTES = 20  # Memory per pixel value of an image, while it is augmented and normalized


@dataclass(frozen=True)
class LayerCost:
    """A layer's FLOPs and bytes per sample. `weight_bytes` and `cast_bytes` are per layer."""

    forward_flops: int
    backward_flops: int  # 0 if the backward pass does not reach the layer
    saved_bytes: int  # Activations saved for the backward pass
    input_bytes: int  # A checkpointed layer saves only its input.
    weight_bytes: int  # In the compute dtype
    cast_bytes: int  # Copies of trainable float32 weights in that dtype, which are saved too


class CostModel:
    def __init__(self, network: Network, batch: Batch, dtype: torch.dtype, is_compiled: bool) -> None:
        """Only the shapes of `batch` matter. `network` may be on the meta device."""
        self._config, self._element_size, self._is_compiled = network.config, dtype.itemsize, is_compiled
        config, backbone = network.config, network.backbone
        camera_count, template = batch.inputs.images.shape[1], config.backbone_spec.image_template
        image_length = backbone.vision.token_count + len(template.before_image) + len(template.after_image)
        prefix_length = camera_count * image_length + batch.prompt_length + config.state_token
        draw_count = len(batch.time) // batch.sample_count

        # Each tower's tokens per sample, and keys per token
        towers: list[tuple[nn.Module, int, int]] = [(backbone.layers, prefix_length, prefix_length)]
        if isinstance(backbone.vision, Siglip):
            patch_count = backbone.vision.patches_per_side**2
            towers.append((backbone.vision, camera_count * patch_count, patch_count))
        for expert, horizon in (
            (network.ear, config.reference_horizon),
            (network.head, config.action_horizon),
        ):
            if expert:
                towers.append((expert, draw_count * horizon, prefix_length + horizon))
        backward_layers = get_backward_layers(network)
        costs: dict[nn.Module, LayerCost] = {}
        for tower, token_count, key_count in towers:
            if layers := get_layers(tower):
                cost = self._compute_layer_cost(
                    layers[0], token_count, key_count, layers[0] in backward_layers
                )
                costs |= dict.fromkeys(layers, cost)
        self._backward_layers = [costs[layer] for layer in backward_layers]
        self._layers = list(costs.values())

        # Outside the layers: the images, the prefix's keys and values, the IAR and a convolutional encoder
        cache_size = 2 * config.depth * prefix_length * config.kv_heads * config.head_dim
        image_size = batch.inputs.images[0].numel()
        self._other_bytes = IMAGE_BYTES * image_size + 4 * cache_size * self._element_size
        self._other_bytes += 16 * prefix_length * config.language_width
        self._other_flops = 0
        if network.iar:
            inner_width = next(_get_linears(network.iar)).out_features
            self._other_flops += 6 * cache_size * inner_width
            self._other_bytes += 4 * config.depth * prefix_length * inner_width * self._element_size
        if not isinstance(backbone.vision, Siglip):
            cell_count = camera_count * (config.image_size // 4) ** 2
            weight_count = config.vision_width * (48 + 9 * config.vision_width + config.keypoints)
            self._other_flops += (6 if is_trainable(backbone.vision) else 2) * cell_count * weight_count
            self._other_bytes += 4 * cell_count * (8 * config.vision_width + 4 * config.keypoints)

    @property
    def checkpointable_layer_count(self) -> int:
        return len(self._backward_layers)

    @property
    def flops_per_sample(self) -> int:
        """Forward and backward matmul FLOPs, excluding the recomputation of checkpointed layers."""
        return self._other_flops + sum(layer.forward_flops + layer.backward_flops for layer in self._layers)

    def estimate_working_bytes(self, sample_count: int) -> int:
        """Peak memory of a forward pass that saves no activations, as in validation."""
        max_saved_bytes = max(layer.saved_bytes for layer in self._layers)
        return sample_count * (self._other_bytes + max_saved_bytes)

    def estimate_activation_bytes(self, sample_count: int, checkpointed_count: int) -> int:
        """Peak memory of a forward and backward pass, excluding weights, gradients and optimizer state."""
        checkpointed = self._backward_layers[:checkpointed_count]
        retained = self._backward_layers[checkpointed_count:]
        saved_bytes = sum(layer.input_bytes for layer in checkpointed)
        saved_bytes += sum(layer.saved_bytes for layer in retained)
        max_saved_bytes = max(layer.saved_bytes for layer in self._backward_layers)
        saved_bytes += max((layer.saved_bytes for layer in checkpointed), default=0)  # While it is recomputed
        cast_bytes = sum(layer.cast_bytes for layer in retained)
        cast_bytes += 3 * max(layer.cast_bytes for layer in self._layers)
        working_bytes = max(
            self.estimate_working_bytes(sample_count),
            round(sample_count * (self._other_bytes + BACKWARD_WORKING_SET * max_saved_bytes)),
        )
        return sample_count * saved_bytes + working_bytes + cast_bytes

    def estimate_seconds(
        self,
        sample_count: int,
        checkpointed_count: int,
        throughput: DeviceThroughput,
        is_gpu: bool,
        uses_cuda_graphs: bool,
    ) -> float:
        """Duration of one forward and backward pass."""
        recomputed = self._backward_layers[:checkpointed_count]
        flops = self.flops_per_sample + sum(layer.forward_flops for layer in recomputed)
        kernel_count, moved_bytes = float(KERNELS_OUTSIDE_LAYERS), 4.0 * sample_count * self._other_bytes
        for layers, factor in ((self._layers + recomputed, 1), (self._backward_layers, BACKWARD_COST_FACTOR)):
            kernel_count += factor * len(layers) * FORWARD_KERNELS_PER_LAYER[self._is_compiled]
            saved_bytes = sample_count * sum(layer.saved_bytes for layer in layers)
            weight_bytes = sum(layer.weight_bytes + 4 * layer.cast_bytes for layer in layers)
            moved_bytes += factor * (
                saved_bytes * BYTES_MOVED_PER_SAVED_BYTE[self._is_compiled] + weight_bytes
            )
        seconds = sample_count * flops / throughput.flops_per_second / MATMUL_EFFICIENCY
        seconds += moved_bytes / throughput.bytes_per_second
        if not is_gpu:
            return seconds + kernel_count * DISPATCH_SECONDS
        seconds += kernel_count * KERNEL_SECONDS
        host_seconds = kernel_count * DISPATCH_SECONDS + len(recomputed) * CHECKPOINT_HOOK_SECONDS
        return seconds if uses_cuda_graphs else max(seconds, host_seconds)

    def _compute_layer_cost(
        self, layer: nn.Module, token_count: int, key_count: int, needs_backward: bool
    ) -> LayerCost:
        config, element_size = self._config, self._element_size
        matrices = [weight for weight in layer.parameters() if weight.ndim == 2]
        weight_count = sum(weight.numel() for weight in matrices)
        trainable_count = sum(weight.numel() for weight in matrices if weight.requires_grad)
        down = layer.get_submodule("down")
        assert isinstance(down, nn.Linear)
        width, mlp_width = down.out_features, down.in_features
        # A matmul saves its input only for its weight's gradient.
        if isinstance(layer, SiglipLayer):
            attention_width = width
            saved_bytes = 8 * width + element_size * (4 * width + mlp_width)
            matmul_input_bytes = element_size * (2 * width + mlp_width)
            eager_only_bytes = element_size * 2 * width  # Autocast casts each projection's input separately.
        else:
            attention_width = config.heads * config.head_dim
            qkv_width = attention_width + 2 * config.kv_heads * config.head_dim
            modulation_width = sum(linear.out_features for linear in _get_linears(layer, "modulation"))
            saved_bytes = 8 * width + element_size * (qkv_width + 2 * mlp_width + modulation_width)
            saved_bytes += (2 + element_size) * config.heads * key_count  # Attention scores and probabilities
            saved_bytes += 4 * width if modulation_width else 0  # An adaptive norm's unmodulated output
            matmul_input_bytes = element_size * (2 * width + attention_width + mlp_width)
            eager_only_bytes = 8 * width + element_size * (mlp_width + attention_width)
        saved_bytes += matmul_input_bytes if trainable_count else 0
        saved_bytes += 0 if self._is_compiled else eager_only_bytes
        attention_flops = 4 * key_count * attention_width
        backward_flops = 2 * (weight_count + trainable_count + attention_flops) if needs_backward else 0
        return LayerCost(
            forward_flops=token_count * (2 * weight_count + attention_flops),
            backward_flops=token_count * backward_flops,
            saved_bytes=token_count * saved_bytes,
            input_bytes=token_count * 4 * width,
            weight_bytes=weight_count * element_size,
            cast_bytes=trainable_count * element_size if element_size < 4 else 0,
        )


def _get_linears(module: nn.Module, suffix: str = "") -> Iterator[nn.Linear]:
    for name, child in module.named_modules():
        if isinstance(child, nn.Linear) and name.endswith(suffix):
            yield child
