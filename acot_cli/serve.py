"""acot serve"""

import logging
import math
import signal
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from acot_cli.options import CHECKPOINT_HELP, Device, FlowSteps, Precision
from acot_cli.output import INTERRUPTED_EXIT_CODE, JsonFlag, print_result

ALOHA_JOINT_COUNT = 6

logger = logging.getLogger(__name__)


def serve(
    checkpoint: Annotated[str, typer.Argument(metavar="CKPT", help=CHECKPOINT_HELP)],
    host: Annotated[
        str, typer.Option(help="Address to listen on. Any non-loopback address requires ACOT_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port to listen on. 0 selects a free port.")
    ] = 8000,
    instruction: Annotated[
        str | None,
        typer.Option(
            help="Instruction for requests without a prompt. Default: the config's data.instruction."
        ),
    ] = None,
    camera: Annotated[
        list[str] | None,
        typer.Option(
            metavar="POLICY=CLIENT", help="Map a policy camera to a client camera. May be repeated."
        ),
    ] = None,
    adapt_to_pi: Annotated[
        bool | None,
        typer.Option(help="Whether training used openpi's adapt_to_pi, if the import does not record it."),
    ] = None,
    reset_pose: Annotated[
        str | None,
        typer.Option(metavar="A,B,C,D,E,F", help="Home pose for an ALOHA client: joint angles in radians."),
    ] = None,
    droid_actions: Annotated[
        Literal["velocity", "position"],
        typer.Option(
            help="Action type that a DROID client executes. openpi's example uses joint velocities."
        ),
    ] = "velocity",
    tls_cert: Annotated[Path | None, typer.Option(help="PEM certificate, to serve wss://.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="PEM private key, if it is not in --tls-cert.")] = None,
    max_connections: Annotated[
        int, typer.Option(min=1, help="Maximum number of clients. Further clients get HTTP 503.")
    ] = 32,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Maximum number of queued requests. Further ones are rejected.")
    ] = 64,
    max_batch: Annotated[int, typer.Option(min=1, max=256, help="Maximum number of requests per batch.")] = 8,
    max_samples: Annotated[int, typer.Option(min=1, help="Maximum samples per request and per batch.")] = 64,
    max_message_mb: Annotated[
        int,
        typer.Option(min=1, max=2047, help="Maximum message size in MB. A larger one closes the connection."),
    ] = 32,
    max_image_size: Annotated[
        int, typer.Option("--max-picture-side", min=1, help="Maximum image height and width in pixels.")
    ] = 4096,
    seed: Annotated[int, typer.Option(min=0, help="Noise seed for requests without a seed.")] = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    flow_steps: FlowSteps = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve a policy over openpi's websocket protocol."""
    import acot
    from acot.compatibility import validate_compatibility
    from acot.compatibility.signature import Signature, get_signature
    from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT
    from acot.serving.address import is_loopback, read_api_key
    from acot.serving.config import ServerConfig, create_tls_context
    from acot.serving.server import PolicyServer
    from acot.utils.signals import catch_stop_signals, handle_signals

    config = ServerConfig(
        host=host,
        port=port,
        api_key=read_api_key(),
        tls=create_tls_context(tls_cert, tls_key),
        instruction=instruction,
        cameras=_parse_camera_names(camera or []),
        reset_pose=None if reset_pose is None else _parse_reset_pose(reset_pose),
        droid_actions=droid_actions,
        seed=seed,
        max_connections=max_connections,
        max_queue=max_queue,
        max_batch=max_batch,
        max_samples=max_samples,
        max_message_mb=max_message_mb,
        max_image_size=max_image_size,
    )
    policy = acot.load(
        checkpoint, device=device, precision=precision, flow_steps=flow_steps, adapt_to_pi=adapt_to_pi
    )
    client = Signature(policy.embodiment.keep_only_names(), "client")
    validate_compatibility(get_signature(policy), client, f"{checkpoint} cannot be served")
    training_instructions = {dataset.settings.instruction for dataset in policy.manifest.datasets}
    if instruction is not None:
        policy.check_instruction(instruction)
    elif len(training_instructions) == 1:
        config = replace(config, instruction=training_instructions.pop())
    server = PolicyServer(policy, config)
    logger.info("Warming up.")
    policy.warm_up(max_batch, min(MONITOR_SAMPLE_COUNT, max_samples))
    server.warm_up(config.instruction or policy.codec.example_instruction)
    received_sigterm = threading.Event()

    def handle_sigterm(*_: object) -> None:
        """SIGTERM exits with code 0, because a service manager treats any other code as a failure."""
        received_sigterm.set()
        stop_event.set()

    with (
        catch_stop_signals() as stop_event,
        handle_signals(handle_sigterm, signal.SIGTERM),
        server.start_listening() as url,
    ):
        if not config.tls and not is_loopback(host):
            logger.warning("Without --tls-cert, the API key and the images are sent unencrypted.")
        embodiment = policy.embodiment
        result = {
            "url": url,
            "key_required": bool(config.api_key),
            "cameras": embodiment.cameras,
            "state_dim": embodiment.state_dim,
            "action_dim": embodiment.action_dim,
            "chunk": policy.codec.model.action_horizon,
            "fps": embodiment.fps,
            "instruction": config.instruction,
        }
        frequency = f" at {embodiment.fps:g} Hz" if embodiment.fps else ""
        lines = [
            f"Serving {checkpoint} on {url}, with{'' if config.api_key else 'out'} an API key. "
            "Ctrl-C stops it.",
            f"Cameras: {', '.join(embodiment.cameras)}",
            f"State: {', '.join(embodiment.state_names)}",
            f"Actions: {', '.join(embodiment.action_names)}",
            f"Chunk: {result['chunk']} actions{frequency}",
        ]
        if config.instruction:
            lines.append(f"Default instruction: {config.instruction}")
        print_result(result, "\n".join(lines), as_json)
        server.process_requests(stop_event)
    logger.info("Stopped.")
    raise typer.Exit(0 if received_sigterm.is_set() else INTERRUPTED_EXIT_CODE)


def _parse_reset_pose(text: str) -> tuple[float, ...]:
    from acot.errors import ConfigError

    with suppress(ValueError):
        angles = tuple(map(float, text.split(",")))
        if len(angles) == ALOHA_JOINT_COUNT and all(abs(angle) <= math.pi for angle in angles):
            return angles
    raise ConfigError(
        f"--reset-pose is '{text}', but must be {ALOHA_JOINT_COUNT} angles in radians, from -pi to pi. "
        "openpi's ALOHA checkpoints use --reset-pose 0,-1.5,1.5,0,0,0."
    )


def _parse_camera_names(pairs: list[str]) -> dict[str, str]:
    from acot.errors import ConfigError
    from acot.serving.layouts import FLAT_KEY_PREFIX

    names = {
        policy_name: client_name.removeprefix(FLAT_KEY_PREFIX)
        for policy_name, _, client_name in (pair.partition("=") for pair in pairs)
    }
    if not all(names.values()) or len(set(names.values())) < len(pairs):
        raise ConfigError(
            f"--camera must be POLICY=CLIENT with unique names, as in front=cam_high, got {', '.join(pairs)}."
        )
    return names
