"""Flow matching. Time 1 is pure noise and time 0 is data.

Shapes: B batch, S timesteps of a chunk or a reference, A action dimensions.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

MIN_PERIOD, MAX_PERIOD = 0.004, 4.0
MIN_TIME_DIVISOR = 0.1  # Dividing by a smaller time would let errors near the data dominate the loss.

# From noisy actions [B, S, A] and their flow time, [B, 1] or [B, S], to the velocity [B, S, A]
VelocityField = Callable[[Tensor, Tensor], Tensor]
Integrator = Callable[[VelocityField, Tensor, int, Tensor | None], Tensor]  # The type of `integrate_flow`


def compute_time_features(time: Tensor, width: int) -> Tensor:
    """Sines, then cosines, of `time` [...] over geometrically spaced periods: [..., width]."""
    spacing = torch.linspace(0, 1, width // 2, device=time.device)
    phases = time[..., None] * (2 * math.pi / (MIN_PERIOD * (MAX_PERIOD / MIN_PERIOD) ** spacing))
    return torch.cat([phases.sin(), phases.cos()], -1)


def convert_sample_to_velocity(denoised: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
    """The velocity that moves `noisy` at `time` to `denoised` at time 0."""
    return (noisy - denoised) / time[:, :, None].clamp(min=MIN_TIME_DIVISOR)


def compute_flow_errors(
    velocity: VelocityField, target: Tensor, noise: Tensor, time: Tensor, prefix_mask: Tensor | None = None
) -> Tensor:
    """The velocity errors [B, S, A] on the straight path from `target` to `noise`.

    Timesteps in `prefix_mask` [B, S] get flow time 0, so no noise, and an error of 0.
    """
    time = time if prefix_mask is None else time * ~prefix_mask
    errors = velocity(torch.lerp(target, noise, time[:, :, None]), time) - (noise - target)
    return errors if prefix_mask is None else errors * ~prefix_mask[:, :, None]


def integrate_flow(
    velocity: VelocityField, noise: Tensor, steps: int, prefix_mask: Tensor | None = None
) -> Tensor:
    """Integrate from `noise` to data in Euler steps. Timesteps in `prefix_mask` [B, S] do not change."""
    step_indices = torch.arange(steps, device=noise.device)[:, None, None]
    times, step_size = compute_schedule(noise, step_indices, steps, prefix_mask)
    actions = noise
    for time in times:
        actions = torch.addcmul(actions, velocity(actions, time), step_size)
    return actions


def apply_euler_step(
    velocity: VelocityField, actions: Tensor, step_index: int | Tensor, steps: int, prefix_mask: Tensor | None
) -> Tensor:
    """One step of `integrate_flow`, for ONNX tracing."""
    time, step_size = compute_schedule(actions, step_index, steps, prefix_mask)
    return torch.addcmul(actions, velocity(actions, time), step_size)


def compute_schedule(
    actions: Tensor, step_index: int | Tensor, steps: int, prefix_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The flow time [..., B, S] at `step_index` and the step size [B, S, 1]. Both are 0 in `prefix_mask`."""
    update_mask = actions.new_ones(1, 1) if prefix_mask is None else (~prefix_mask).to(actions.dtype)
    return update_mask * (steps - step_index) / steps, update_mask[:, :, None] / -steps
