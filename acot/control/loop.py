"""The control loop, shared by `acot run`, `acot eval` and `acot data record`."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from acot.control.chunk_executor import ChunkExecutor
from acot.control.guards import Guard
from acot.types import Env, Observation, Plan, Request


@dataclass(frozen=True)
class Tick:
    """One control step, just before its command is sent. `plan` is set if it arrived at this step.

    The state and the guarded command are in the policy's action space, like the plan.
    """

    observation: Observation
    command: np.ndarray
    plan: Plan | None = None
    plan_age: int = 0  # Steps since the plan's observation


@dataclass(frozen=True)
class LoopResult:
    success: bool
    steps: int
    guard_events: dict[str, int]


ControlLoop = Generator[Request, Plan | None, LoopResult]


def create_control_loop(
    env: Env,
    *,
    seed: Sequence[int],
    max_steps: int,
    samples: int = 1,
    on_tick: Callable[[Tick], None] | None = None,
    on_plan: Callable[[int, Plan], object] = lambda step, plan: None,
    should_stop: Callable[[], bool] = lambda: False,
    executor: ChunkExecutor | None = None,
) -> ControlLoop:
    """Yield a request whenever a plan is due, and execute the chunk that the caller sends back.

    The caller does the planning, so it can batch requests over many arms. An asynchronous caller sends None
    until the plan is ready, and receives the same request again at the next tick.
    `executor` decides when to replan and which action is next. By default it executes half of each chunk.
    `on_plan` receives the step of the plan's observation. `env.hold` is called however the loop ends.
    """
    rng = np.random.default_rng(seed)
    step_count, request_step = 0, 0
    request: Request | None = None
    received: tuple[Plan, int] | None = None  # The unreported plan, and the step of its request
    try:
        executor = executor or ChunkExecutor(Guard(env.embodiment, env.limits, env.state()))
        while step_count < max_steps and not env.has_succeeded() and not should_stop():
            state = executor.begin_tick(env.state())
            images = env.images() if on_tick or executor.always_reads_images or executor.is_plan_due else {}
            observation = Observation(images, state, env.instruction)
            while executor.pending_request or executor.is_plan_due:
                if not executor.pending_request:
                    request = executor.create_request(observation, int(rng.integers(2**63)), samples)
                    request_step = step_count
                if not request or (plan := (yield request)) is None:
                    break
                if executor.receive_plan(plan):
                    on_plan(request_step, plan)
                    received = plan, request_step
            if (action := executor.pop_action()) is None:  # Waiting and approaching do not count as steps.
                env.step(executor.guard.limit_action(executor.get_idle_action()))
                continue
            command = executor.guard.limit_action(action)
            if on_tick:
                if request and request_step == step_count:
                    observation = request.observation
                tick_plan, plan_age = (received[0], step_count - received[1]) if received else (None, 0)
                on_tick(Tick(observation, executor.decoder.encode_command(command), tick_plan, plan_age))
            env.step(command)
            step_count, received = step_count + 1, None
        return LoopResult(env.has_succeeded(), step_count, dict(executor.guard.events))
    finally:
        env.hold()


def run_loops(
    loops: Sequence[ControlLoop], plan_batch: Callable[[Sequence[Request]], list[Plan]]
) -> list[LoopResult]:
    """Run `loops` to completion, and plan all pending requests in one batch."""
    results: dict[int, LoopResult] = {}
    plans: dict[int, Plan | None] = dict.fromkeys(range(len(loops)))
    with ExitStack() as stack:
        for loop in loops:
            stack.enter_context(closing(loop))  # If planning fails, every arm holds.
        while plans:
            requests = {}
            for index, plan in plans.items():
                try:
                    requests[index] = next(loops[index]) if plan is None else loops[index].send(plan)
                except StopIteration as stop:
                    results[index] = stop.value
            plans = dict(zip(requests, plan_batch(list(requests.values())), strict=True)) if requests else {}
    return [results[index] for index in range(len(loops))]
