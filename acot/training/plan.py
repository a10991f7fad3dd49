"""The execution plan of a training step. It affects the update only through rounding."""

import json
import math
from dataclasses import asdict, dataclass, replace

from acot.config import TrainConfig
from acot.utils.filesystem import write_text

PLAN_FILE = "plan.json"
# A stored plan is valid only while these keys of [train] are unchanged.
PLAN_CONFIG_KEYS = {"batch_size", "micro_batch_size", "activation_checkpointing"}


@dataclass(frozen=True)
class TrainingPlan:
    micro_batch_size: int
    checkpointed_layer_count: int = 0
    is_compiled: bool = False
    uses_cuda_graphs: bool = False

    def format_summary(self) -> str:
        parts = [
            f"micro-batches of {self.micro_batch_size}",
            f"{self.checkpointed_layer_count or 'no'} layers checkpointed",
            "compiled" if self.is_compiled else "not compiled",
        ]
        return ", ".join(parts + ["CUDA graphs"] * self.uses_cuda_graphs)

    def reduce_memory(self, sample_count: int, max_checkpointed_count: int) -> "TrainingPlan | None":
        """Return the plan to try after an out-of-memory error, or None. `sample_count` is per rank."""
        if self.micro_batch_size > 1:
            pass_count = math.ceil(sample_count / (self.micro_batch_size // 2))
            return replace(self, micro_batch_size=math.ceil(sample_count / pass_count))
        if self.checkpointed_layer_count < max_checkpointed_count:
            return replace(self, checkpointed_layer_count=max_checkpointed_count)
        return replace(self, uses_cuda_graphs=False) if self.uses_cuda_graphs else None


def write_plan(config: TrainConfig, plan: TrainingPlan) -> None:
    content = {"plan": asdict(plan), "settings": config.model_dump(include=PLAN_CONFIG_KEYS)}
    write_text(config.out / PLAN_FILE, json.dumps(content, indent=2))


def read_plan(config: TrainConfig) -> TrainingPlan | None:
    """Return the run's last plan, or None if it is missing, corrupt or was chosen for other settings."""
    try:
        content = json.loads((config.out / PLAN_FILE).read_bytes())
        is_current = content["settings"] == config.model_dump(include=PLAN_CONFIG_KEYS)
        plan = TrainingPlan(**content["plan"])
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return plan if is_current else None


def round_prompt_length(length: int, max_length: int) -> int:
    """Round up to a bucket, since each distinct length needs a compilation and a CUDA graph."""
    multiple = 8 if length <= 32 else 16
    return min(max_length, math.ceil(length / multiple) * multiple)
