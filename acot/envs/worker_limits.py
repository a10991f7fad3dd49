"""The number of simulator workers that fit within the CPU and memory limits of this process."""

from acot.utils.cgroups import get_available_host_memory
from acot.utils.process_pool import MAX_WORKER_COUNT, count_available_cpus


def compute_max_workers(bytes_per_worker: int) -> int:
    memory_limit = get_available_host_memory() // bytes_per_worker
    return max(1, min(MAX_WORKER_COUNT, count_available_cpus(), memory_limit))
