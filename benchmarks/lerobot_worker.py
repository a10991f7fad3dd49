"""Time inference or training of LeRobot's policies with random weights.

Usage: LEROBOT_ENV/bin/python benchmarks/lerobot_worker.py infer|train [--device cuda] CASE [CASE ...]

LEROBOT_ENV has lerobot[pi,smolvla,peft], and does not need acot. A CASE is a comma-separated list of fields
of `Case`, such as cameras=3,actions=50,compile_mode=max-autotune. Each case prints one JSON object on one
line as soon as it ends. A failed case has an "error" key, and the remaining cases still run. The exit code
is 1 if a case failed for any reason other than exhausted GPU memory.

Inputs are tensors and token ids that are already on the device, so LeRobot's processors are not timed.
Training updates the same parts of pi0.5 as acot's pi05 template.

Precisions:
  float32   All weights in float32.
  bfloat16  LeRobot's dtype=bfloat16. pi0.5's vision encoder and norms stay in float32.
  default   The weights as the policy's default configuration creates them.
  mixed     The weights of bfloat16, under autocast, as with LeRobot's accelerator.mixed_precision=bf16.
  autocast  All matrices in bfloat16, under autocast. LeRobot has no option for this.
"""

import argparse
import gc
import json
import math
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, fields
from typing import Any

import lerobot
import torch
import transformers
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config
from transformers.initialization import no_init_weights

IMAGE_SIZES = {"pi05": 224, "smolvla": 512}
FLOW_STEP_COUNT, STATE_WIDTH, ACTION_WIDTH = 10, 8, 7
PRECISIONS = ("float32", "bfloat16", "default", "mixed", "autocast")
COMPILE_MODES = ("none", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
LORA_RANK = 16
LORA_TARGETS = (
    r".*\.(language_model|gemma_expert\.model)\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"
)
FULLY_TRAINED_MODULES = (
    "vision_tower",
    "multi_modal_projector",
    "action_in_proj",
    "action_out_proj",
    "time_mlp_in",
    "time_mlp_out",
)


@dataclass(frozen=True)
class Case:
    cameras: int = 2
    actions: int = 10
    prompt_tokens: int = 20
    padded: bool = True  # Pads the prompt to tokenizer_max_length, as pi0.5's processor does.
    precision: str = "bfloat16"
    compile_mode: str = "none"  # "none" is eager. LeRobot's compile_model defaults to "max-autotune".
    batch_size: int = 1
    checkpointing: bool = False  # Gradient checkpointing. It applies to training only.

    @property
    def weight_precision(self) -> str:
        return "bfloat16" if self.precision == "mixed" else self.precision


def parse_case(text: str) -> Case:
    field_types = {field.name: field.type for field in fields(Case)}
    choices = {"precision": PRECISIONS, "compile_mode": COMPILE_MODES}
    values: dict[str, Any] = {}
    for assignment in filter(None, text.split(",")):
        name, _, value = assignment.partition("=")
        if name not in field_types:
            raise argparse.ArgumentTypeError(f"unknown field {name!r}; expected one of {list(field_types)}")
        if field_types[name] is int:
            if not value.isdecimal() or int(value) < 1:
                raise argparse.ArgumentTypeError(f"{name} must be a positive integer, got {value!r}")
            values[name] = int(value)
            continue
        allowed = choices.get(name, ("true", "false"))
        if value not in allowed:
            raise argparse.ArgumentTypeError(f"{name} must be one of {allowed}, got {value!r}")
        values[name] = value == "true" if field_types[name] is bool else value
    return Case(**values)


def build_input_features(policy_name: str, camera_count: int) -> dict[str, PolicyFeature]:
    image = PolicyFeature(FeatureType.VISUAL, (3, IMAGE_SIZES[policy_name], IMAGE_SIZES[policy_name]))
    cameras = {f"observation.images.camera_{index}": image for index in range(camera_count)}
    return cameras | {"observation.state": PolicyFeature(FeatureType.STATE, (STATE_WIDTH,))}


def build_policy(policy_name: str, case: Case, device: torch.device) -> Any:
    """Allocate a frozen policy on `device`, with random weights in the case's precision."""
    overrides: dict[str, Any] = {"num_steps": FLOW_STEP_COUNT}
    if policy_name == "pi05":
        overrides = {"num_inference_steps": FLOW_STEP_COUNT, "optimizer_fused": device.type == "cuda"}
        if case.precision != "default":
            overrides["dtype"] = torch.float32 if case.precision == "float32" else torch.bfloat16
    config = make_policy_config(
        policy_name,
        input_features=build_input_features(policy_name, case.cameras),
        output_features={"action": PolicyFeature(FeatureType.ACTION, (ACTION_WIDTH,))},
        device=device.type,
        **overrides,
    )
    with device, no_init_weights():  # The default initialization takes minutes on a CPU.
        policy = get_policy_class(policy_name)(config).requires_grad_(False).eval()
    for module in policy.modules():
        has_matrix = isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Embedding)
        for weight in module.parameters(recurse=False):
            if case.precision == "float32":
                weight.data = torch.empty_like(weight, dtype=torch.float32)
            elif case.precision == "autocast" and has_matrix:
                weight.data = torch.empty_like(weight, dtype=torch.bfloat16)
    random_values = torch.randn(1_000_003, device=device)
    for name, weight in policy.named_parameters():
        if "lm_head" not in name:  # Unused. Leaving it unwritten keeps it out of resident memory on a CPU.
            block = random_values * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
            for part in weight.view(-1).split(len(block)):
                part.copy_(block[: len(part)])
    return policy


def add_adapters(policy: Any) -> Any:
    """Wrap `policy` as LeRobot's trainer does for its peft.* options."""
    policy.config.pretrained_path = "random-weights"  # wrap_with_peft requires a value, and loads nothing.
    return policy.wrap_with_peft(
        peft_cli_overrides={
            "method_type": "LORA",
            "r": LORA_RANK,
            "target_modules": LORA_TARGETS,
            "full_training_modules": list(FULLY_TRAINED_MODULES),
        }
    )


@contextmanager
def apply_case(policy: Any, case: Case) -> Iterator[None]:
    """Set the case's shapes and compile mode on an existing policy, which may have a peft wrapper."""
    config = policy.config
    config.input_features = build_input_features(config.type, case.cameras)
    config.chunk_size = config.n_action_steps = case.actions
    model = (policy.get_base_model() if config.use_peft else policy).model
    if config.use_peft and case.checkpointing:
        model.gradient_checkpointing_enable()
    elif config.use_peft:
        model.gradient_checkpointing_disable()
    # These are the methods that compile_model=True compiles in the model's constructor.
    compiled_methods = () if case.compile_mode == "none" else ("sample_actions", "forward")
    for name in compiled_methods:
        setattr(model, name, torch.compile(getattr(model, name), mode=case.compile_mode))
    try:
        yield
    finally:
        for name in compiled_methods:
            delattr(model, name)
        if compiled_methods:
            torch.compiler.reset()  # Otherwise the next case would be compiled with dynamic shapes.


def build_batch(config: Any, case: Case, device: torch.device) -> dict[str, torch.Tensor]:
    slot_count = max(case.prompt_tokens, config.tokenizer_max_length if case.padded else 0)
    positions = torch.arange(slot_count, device=device).repeat(case.batch_size, 1)
    batch = {
        name: torch.rand(case.batch_size, *feature.shape, device=device)
        for name, feature in config.input_features.items()
    }
    batch["observation.language.tokens"] = positions + 1
    batch["observation.language.attention_mask"] = positions < case.prompt_tokens
    return batch


def create_autocast(case: Case, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=case.precision in ("mixed", "autocast"))


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure_durations_ms(workload: Callable[[], Any], repeat_count: int, device: torch.device) -> list[float]:
    """Time `repeat_count` calls of `workload`, which is already warmed up."""
    durations_ms = []
    synchronize_device(device)
    for _ in range(repeat_count):
        start = time.perf_counter()
        workload()
        synchronize_device(device)
        durations_ms.append(1000 * (time.perf_counter() - start))
    return durations_ms


def benchmark_workload(
    workload: Callable[[], Any], case: Case, repeat_count: int, device: torch.device
) -> dict[str, Any]:
    is_cuda = device.type == "cuda"
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    # On CUDA, call 1 compiles, call 2 records the CUDA graphs, and call 3 replays them.
    for _ in range(3 if is_cuda else 1):
        workload()
        synchronize_device(device)
    warmup_seconds = time.perf_counter() - start
    durations_ms = measure_durations_ms(workload, repeat_count, device)
    median_ms = statistics.median(durations_ms)
    result = {
        "median_ms": median_ms,
        "fastest_ms": min(durations_ms),
        "samples_per_second": 1000 * case.batch_size / median_ms,
        "warmup_seconds" if case.compile_mode == "none" else "compile_seconds": warmup_seconds,
    }
    if is_cuda:
        result["peak_memory_bytes"] = torch.cuda.max_memory_allocated(device)
        result["peak_reserved_bytes"] = torch.cuda.max_memory_reserved(device)
    else:  # The peak of the whole process. Linux reports ru_maxrss in KiB.
        result["peak_memory_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result


def benchmark_inference(policy: Any, case: Case, repeat_count: int, device: torch.device) -> dict[str, Any]:
    batch = build_batch(policy.config, case, device)
    outputs = []

    def predict_actions() -> None:
        with torch.inference_mode(), create_autocast(case, device):
            # A CUDA graph's next replay overwrites its output, so keep a copy.
            outputs.append(policy.predict_action_chunk(dict(batch)).clone())

    result = benchmark_workload(predict_actions, case, repeat_count, device)
    expected_shape = (case.batch_size, case.actions, ACTION_WIDTH)
    if outputs[-1].shape != expected_shape:
        raise RuntimeError(f"actions have shape {tuple(outputs[-1].shape)}, expected {expected_shape}")
    if not torch.stack(outputs).isfinite().all():
        raise RuntimeError("predict_action_chunk returned non-finite actions")
    return result


def benchmark_training(policy: Any, case: Case, repeat_count: int, device: torch.device) -> dict[str, Any]:
    batch = build_batch(policy.config, case, device)
    batch["action"] = torch.randn(case.batch_size, case.actions, ACTION_WIDTH, device=device)
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    optimizer_config = policy.config.get_optimizer_preset()
    optimizer = optimizer_config.build(parameters)
    policy.train()

    def run_step() -> None:
        """Follow update_policy in LeRobot's trainer, for one process without gradient accumulation."""
        with create_autocast(case, device):
            loss, _ = policy(dict(batch))
        loss.backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(parameters, optimizer_config.grad_clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        # The trainer also copies both values to the host at each step.
        if not (math.isfinite(loss.item()) and math.isfinite(gradient_norm.item())):
            raise RuntimeError(f"non-finite loss={loss.item()} or gradient_norm={gradient_norm.item()}")

    try:
        result = benchmark_workload(run_step, case, repeat_count, device)
    finally:
        optimizer.zero_grad()  # A failed step leaves gradients allocated.
    return result | {"trained_parameter_count": sum(parameter.numel() for parameter in parameters)}


def run_cases(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield each case's result. Consecutive cases with the same weight precision share one policy."""
    device = torch.device(options.device)
    is_training = options.task == "train"
    benchmark = benchmark_training if is_training else benchmark_inference
    repeat_count = options.repeats or (5 if is_training else 20)
    environment = {
        "task": options.task,
        "policy": options.policy,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "versions": {package.__name__: package.__version__ for package in (lerobot, transformers, torch)},
    }
    policy, weight_precision = None, None
    for case in options.cases:
        with redirect_stdout(sys.stderr):  # Standard output is reserved for the results.
            try:
                if policy is None or weight_precision != case.weight_precision:
                    policy = None
                    release_memory()
                    policy = build_policy(options.policy, case, device)
                    policy = add_adapters(policy) if is_training else policy
                    weight_precision = case.weight_precision
                    release_memory()
                with apply_case(policy, case):
                    result = benchmark(policy, case, repeat_count, device)
            except Exception as error:
                # The compiler wraps torch.OutOfMemoryError in its own exception types.
                out_of_memory = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
                result = {"error": f"{type(error).__name__}: {error}"[:500], "out_of_memory": out_of_memory}
                if not out_of_memory:
                    traceback.print_exc()
        yield asdict(case) | result | environment
        release_memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["infer", "train"])
    parser.add_argument("cases", nargs="+", type=parse_case, metavar="CASE", help=f"Defaults: {Case()}")
    parser.add_argument("--policy", choices=list(IMAGE_SIZES), default="pi05")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--repeats", type=int, help="Timed calls per case. Default: 20 to infer, 5 to train")
    options = parser.parse_intermixed_args()
    if options.task == "train" and options.policy != "pi05":
        parser.error(f"train supports only --policy=pi05, got {options.policy}")
    if options.repeats is not None and options.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {options.repeats}")
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device=cuda requires a CUDA device, and torch found none")
        # The defaults of LeRobot's training and evaluation scripts.
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    has_failed = False
    for result in run_cases(options):
        print(json.dumps(result), flush=True)
        has_failed |= "error" in result and not result["out_of_memory"]
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
