"""ACoT-VLA: the backbone, EAR, IAR, AGP and action head. All values are normalized.

Shapes: B batch, H action horizon, R reference horizon, A action dimensions (including padding).
"""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from acot.config import ModelConfig
from acot.model.agp import PaperAgp
from acot.model.backbone import Backbone, DataShape, NetworkInputs, PrefixCache
from acot.model.expert import ActionExpert
from acot.model.flow import (
    Integrator,
    VelocityField,
    compute_flow_errors,
    convert_sample_to_velocity,
    integrate_flow,
)
from acot.model.iar import ImplicitReasoner
from acot.model.meta_init import use_meta_init
from acot.model.timed_agp import TimedAgp

COMPONENTS = ("backbone", "ear", "iar", "agp", "head")


class ActionTensors(NamedTuple):
    """Targets, noise or samples. Without an EAR, `reference` is ignored."""

    actions: Tensor  # [B, H, A]
    reference: Tensor  # [B, R, A]


class Losses(NamedTuple):
    total: Tensor
    action: Tensor
    reference: Tensor | None


class EncodedObservation(NamedTuple):
    """The outputs of the backbone and the IAR, which condition the experts."""

    prefix: PrefixCache
    iar_tokens: Tensor | None  # [B, depth, head_width]

    def select_samples(self, indices: Tensor) -> "EncodedObservation":
        """Index the batch axis. `indices` may repeat."""
        keys, values, valid = self.prefix
        prefix = PrefixCache(
            tuple(key[indices] for key in keys), tuple(value[indices] for value in values), valid[indices]
        )
        return EncodedObservation(prefix, None if self.iar_tokens is None else self.iar_tokens[indices])

    def repeat_samples(self, count: int) -> "EncodedObservation":
        """Repeat each sample `count` times consecutively. The keys and values are shared, not copied."""
        if count == 1:
            return self
        prefix = self.prefix._replace(valid=self.prefix.valid.repeat_interleave(count, 0))
        iar_tokens = None if self.iar_tokens is None else self.iar_tokens.repeat_interleave(count, 0)
        return EncodedObservation(prefix, iar_tokens)


class Network(nn.Module):
    def __init__(self, config: ModelConfig, shape: DataShape, meta_components: Container[str] = ()) -> None:
        """`meta_components`, from `COMPONENTS`, are built on the meta device, to be loaded later."""
        super().__init__()

        def select_init_context(component: str) -> AbstractContextManager[object]:
            return use_meta_init() if component in meta_components else nullcontext()

        self.config, self.shape = config, shape
        guide_widths = {"explicit": config.ear_width} if config.ear else {}
        guide_widths |= {"implicit": config.head_width} if config.iar != "none" else {}
        with select_init_context("backbone"):
            self.backbone = Backbone(config, shape)
        with select_init_context("ear"):
            self.ear: ActionExpert | None = None
            if config.ear:
                self.ear = ActionExpert(config, config.ear_width, config.ear_mlp, shape.action_dim)
        with select_init_context("iar"):
            self.iar = ImplicitReasoner(config) if config.iar != "none" else None
        with select_init_context("agp"):
            self.agp: PaperAgp | TimedAgp | None = None
            if guide_widths and config.agp == "timed":
                self.agp = TimedAgp(config, guide_widths)
            elif guide_widths:
                self.agp = PaperAgp(config.head_width, guide_widths)
        with select_init_context("head"):
            self.head = ActionExpert(config, config.head_width, config.head_mlp, shape.action_dim)

    def forward(
        self,
        inputs: NetworkInputs,
        targets: ActionTensors,
        noise: ActionTensors,
        time: Tensor,
        action_prefix_mask: Tensor | None = None,
        trim: bool = True,
        action_mask: Tensor | None = None,
    ) -> Losses:
        """The flow-matching losses at `time` [B]. Actions in `action_prefix_mask` [B, H] get no noise.

        `noise`, `time` and `action_prefix_mask` may hold several consecutive draws per sample, which share
        one backbone pass. `trim` drops the padding common to all samples, which synchronizes with a GPU.
        Dimensions where `action_mask` [B, A] is False have no loss.
        """
        draw_count = len(time) // len(targets.actions)
        context = self._encode_prefix(self.backbone(inputs, trim)).repeat_samples(draw_count)
        if draw_count > 1:
            targets = ActionTensors(*(target.repeat_interleave(draw_count, 0) for target in targets))
            action_mask = None if action_mask is None else action_mask.repeat_interleave(draw_count, 0)
        return self._compute_losses(context, targets, noise, time[:, None], action_mask, action_prefix_mask)

    @torch.no_grad()
    def compute_losses_and_samples(
        self,
        inputs: NetworkInputs,
        targets: ActionTensors,
        noise: ActionTensors,
        time: Tensor,
        action_mask: Tensor | None = None,
    ) -> tuple[Losses, ActionTensors]:
        """The losses and the samples from `noise`, in one backbone pass."""
        context = self._encode_prefix(self.backbone(inputs))
        losses = self._compute_losses(context, targets, noise, time[:, None], action_mask)
        return losses, self.sample(context, noise)

    def _compute_losses(
        self,
        context: EncodedObservation,
        targets: ActionTensors,
        noise: ActionTensors,
        time: Tensor,
        action_mask: Tensor | None,
        action_prefix_mask: Tensor | None = None,
    ) -> Losses:
        def compute_loss(errors: Tensor) -> Tensor:
            return (errors if action_mask is None else errors * action_mask[:, None]).square().mean()

        if action_mask is not None:
            # Sampling leaves arbitrary values in a dimension without a loss. With random targets there, the
            # experts learn to ignore them.
            pairs = zip(targets, noise, strict=True)
            targets = ActionTensors(
                *(target.where(action_mask[:, None], values.roll(1, 1)) for target, values in pairs)
            )
        config, reference, reference_loss = self.config, targets.reference, None
        if self.ear is not None:
            velocity = self._build_ear_velocity(context, use_forward=True)
            errors = compute_flow_errors(velocity, targets.reference, noise.reference, time)
            reference_loss = compute_loss(errors)
            if not config.teacher_forcing:
                # The EAR's one-step estimate, so that the head trains on errors like those at inference
                reference = reference - time[:, :, None] * errors.detach()
        velocity = self._build_head_velocity(context, reference, use_forward=True)
        errors = compute_flow_errors(velocity, targets.actions, noise.actions, time, action_prefix_mask)
        action_loss = compute_loss(errors)
        total = config.action_loss_weight * action_loss
        if reference_loss is not None:
            total = total + config.reference_loss_weight * reference_loss
        return Losses(total, action_loss, reference_loss)

    def encode(self, inputs: NetworkInputs) -> EncodedObservation:
        """Run the backbone and the IAR without trimming padding, so that no shape is data-dependent."""
        return self._encode_prefix(self.backbone(inputs, trim=False))

    def _encode_prefix(self, prefix: PrefixCache) -> EncodedObservation:
        return EncodedObservation(prefix, self.iar(prefix) if self.iar else None)

    @torch.no_grad()
    def sample(
        self,
        context: EncodedObservation,
        noise: ActionTensors,
        has_reference: Tensor | None = None,
        action_prefix_mask: Tensor | None = None,
        steps: int | None = None,
        integrate: Integrator = integrate_flow,
    ) -> ActionTensors:
        """Sample a reference, then a chunk conditioned on it. Without an EAR, the reference remains noise.

        Where `has_reference` [B] is True, `noise.reference` holds a reference to use unchanged. Where
        `action_prefix_mask` [B, H] is True, `noise.actions` holds an action to use unchanged.
        """
        reference, steps = noise.reference, steps or self.config.flow_steps
        if self.ear is not None:
            reference = integrate(self._build_ear_velocity(context), noise.reference, steps, None)
            if has_reference is not None:
                reference = torch.where(has_reference[:, None, None], noise.reference, reference)
        velocity = self._build_head_velocity(context, reference)
        return ActionTensors(integrate(velocity, noise.actions, steps, action_prefix_mask), reference)

    def _build_ear_velocity(self, context: EncodedObservation, use_forward: bool = False) -> VelocityField:
        assert self.ear is not None
        horizon = self.config.reference_horizon
        return self._build_velocity(self.ear, self.ear.embed, context.prefix, horizon, use_forward)

    def _build_head_velocity(
        self, context: EncodedObservation, reference: Tensor, use_forward: bool = False
    ) -> VelocityField:
        guides = {"explicit": self.ear.embed(reference)} if self.ear else {}
        guides |= {} if context.iar_tokens is None else {"implicit": context.iar_tokens}
        apply_agp = None
        if self.agp is not None:
            apply_agp = partial(self.agp, guides=guides) if use_forward else self.agp.bind_guides(guides)

        def embed_actions(actions: Tensor) -> Tensor:
            tokens = self.head.embed(actions)
            return tokens if apply_agp is None else apply_agp(tokens)

        horizon = self.config.action_horizon
        return self._build_velocity(self.head, embed_actions, context.prefix, horizon, use_forward)

    def _build_velocity(
        self,
        expert: ActionExpert,
        embed_actions: Callable[[Tensor], Tensor],
        prefix: PrefixCache,
        horizon: int,
        use_forward: bool,
    ) -> VelocityField:
        """With `use_forward`, call the modules, which training may have compiled.

        Otherwise, precompute what is constant across flow steps.
        """
        run_expert = partial(expert, prefix=prefix) if use_forward else expert.bind_prefix(prefix, horizon)

        def compute_velocity(actions: Tensor, time: Tensor) -> Tensor:
            output = run_expert(embed_actions(actions), time)
            if self.config.predicts == "velocity":
                return output
            return convert_sample_to_velocity(output, actions, time)

        return compute_velocity
