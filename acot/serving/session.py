"""The request loop of one connection. It holds all of the server's per-client state."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from websockets.asyncio.server import ServerConnection

from acot.compatibility import validate_compatibility
from acot.compatibility.signature import ActionType, DataSummary, Signature
from acot.errors import AcotError
from acot.serving.batcher import Job, RequestBatcher
from acot.serving.messages import ACOT_KEY, BATCH_KEY, CHECK_KEY, ServerMetadata, decode_options, encode_plan
from acot.serving.observations import decode_instruction, decode_observation, is_droid_request
from acot.serving.serialization import pack_message, sanitize_text, unpack_message
from acot.serving.state_validation import format_outlier_warning, validate_first_action

MAX_LOG_LINES = 20  # Per connection

logger = logging.getLogger(__name__)


class ClientSession:
    """A native client is acot's `RemotePolicy`, which sends BATCH_KEY and runs its own safety checks."""

    def __init__(
        self, connection: ServerConnection, metadata: ServerMetadata, batcher: RequestBatcher
    ) -> None:
        self.connection, self.metadata, self.batcher = connection, metadata, batcher
        self.client_address = ":".join(map(str, (connection.remote_address or ())[:2]))
        self.seed_generator = np.random.default_rng(batcher.config.seed)
        self.timing: dict[str, float] = {}
        self.logged_messages: set[str] = set()
        self.is_validated = False  # True once a request's images have passed the compatibility check

    async def run(self) -> None:
        """Send one reply per message, in order: a binary frame on success, or a text frame with the error."""
        disconnect_task = asyncio.create_task(self.connection.wait_closed())
        metadata: dict[str, Any] = {ACOT_KEY: self.metadata.model_dump(mode="json")}
        if reset_pose := self.batcher.config.reset_pose:
            metadata["reset_pose"] = list(reset_pose)
        await self.connection.send(pack_message(metadata))
        while not disconnect_task.done():
            await self._handle_message(disconnect_task)

    async def _handle_message(self, disconnect_task: asyncio.Task[None]) -> None:
        frame = await self.connection.recv()
        start_time = time.perf_counter()
        reply: bytes | str
        try:
            jobs, build_reply = self._parse_frame(frame)
            del frame  # Free a possibly large frame before waiting.
            self.batcher.submit(jobs)
            results = asyncio.gather(
                *(asyncio.wrap_future(job.future) for job in jobs), return_exceptions=True
            )
            futures: list[asyncio.Future[Any]] = [results, disconnect_task]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if not results.done():
                self.batcher.cancel_jobs(jobs)
                return
            reply = pack_message(build_reply())
        except AcotError as error:
            reply = sanitize_text(error, 1000)
            self._log_once(logging.INFO, f"request rejected: {reply}")
        except Exception as error:
            reply = "The policy failed on this request. See the server's log."
            self._log_once(logging.ERROR, f"the policy raised {type(error).__name__}: {sanitize_text(error)}")
        await self.connection.send(reply)
        self.timing = {"prev_total_ms": 1000 * (time.perf_counter() - start_time)}

    def _parse_frame(self, frame: str | bytes) -> tuple[list[Job], Callable[[], dict[str, Any]]]:
        """Return the jobs, and a function that builds the reply once they have finished."""
        if isinstance(frame, str):
            raise AcotError("A request must be a binary msgpack frame, got a text frame.")
        message = unpack_message(frame)
        if CHECK_KEY in message:
            job = Job(decode_instruction(message[CHECK_KEY]))
            return [job], lambda: self._build_reply(job)
        if BATCH_KEY not in message:
            job, include_plan = self._create_job(message, is_native_client=False), ACOT_KEY in message
            return [job], lambda: self._build_reply(job, include_plan, is_native_client=False)
        batch, max_batch = message[BATCH_KEY], self.metadata.max_batch
        if not (isinstance(batch, list) and 0 < len(batch) <= max_batch and {*map(type, batch)} == {dict}):
            raise AcotError(f"'{BATCH_KEY}' must be a list of 1 to {max_batch} requests.")
        jobs = [self._create_job(item, is_native_client=True) for item in batch]
        return jobs, lambda: {BATCH_KEY: [self._build_reply(job) for job in jobs]}

    def _create_job(self, message: dict[Any, Any], is_native_client: bool) -> Job:
        policy_metadata = self.metadata.policy
        observation = decode_observation(message, policy_metadata, self.batcher.config, is_native_client)
        if not is_native_client and not self.is_validated:
            client = self._describe_client(message).attach_images(observation.images)
            validate_compatibility(
                policy_metadata.signature, client, "The request is incompatible with the policy"
            )
            self.is_validated = True
        seed, action_dim = int(self.seed_generator.integers(2**63)), policy_metadata.embodiment.action_dim
        request = decode_options(message.get(ACOT_KEY, {}), observation, seed, action_dim)
        return Job(observation.instruction, request)

    def _describe_client(self, message: dict[Any, Any]) -> Signature:
        """The protocol declares no action type. Only a DROID client can be identified, by its keys."""
        embodiment = self.metadata.policy.embodiment.keep_only_names()
        if not is_droid_request(message):
            return Signature(embodiment, "client")
        joint_type: ActionType = "motion" if self.batcher.config.droid_actions == "velocity" else "position"
        joint_types = [joint_type] * (embodiment.action_dim - 1)  # The last action is the gripper.
        return Signature(embodiment, "client", summary=DataSummary((*joint_types, "unknown")))

    def _build_reply(
        self, job: Job, include_plan: bool = True, is_native_client: bool = True
    ) -> dict[str, Any]:
        """`include_plan` adds all samples and their timesteps under ACOT_KEY."""
        plan, warning = job.future.result(), job.warning
        if plan and job.request and not is_native_client:
            policy_metadata, state = self.metadata.policy, job.request.observation.state
            validate_first_action(policy_metadata, state, plan)
            warning = f"{warning} {format_outlier_warning(policy_metadata, state)}".strip()
        reply: dict[str, Any] = {}
        if warning:
            reply["warning"] = warning
            self._log_once(logging.WARNING, sanitize_text(warning))
        if plan is None:
            return reply
        reply["actions"] = plan.actions
        if plan.reference is not None:
            # openpi's ActionChunkBroker indexes every array by the chunk's step, but ignores lists.
            needs_list = len(plan.reference) < len(plan.actions) and not include_plan
            reply["coarse_actions"] = plan.reference.tolist() if needs_list else plan.reference
        if include_plan:
            reply[ACOT_KEY] = encode_plan(plan)
        timing = {"infer_ms": job.inference_ms}
        return reply | {"policy_timing": timing, "server_timing": timing | self.timing}

    def _log_once(self, level: int, message: str) -> None:
        if message not in self.logged_messages and len(self.logged_messages) < MAX_LOG_LINES:
            self.logged_messages.add(message)
            logger.log(level, "Client %s: %s", self.client_address, message)
