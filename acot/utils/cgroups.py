"""The memory and CPUs available to this process, within the cgroup limits of a container or a job."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_total_host_memory() -> int:
    """Return the host's memory or the lowest cgroup limit, in bytes."""
    import psutil  # A simulator's environment imports this module, and may lack psutil.

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_memory_groups())])


def get_available_host_memory(process_count: int = 1) -> int:
    """Return the bytes that each of `process_count` processes like this one can still allocate."""
    import psutil

    resident_bytes = psutil.Process().memory_info().rss * process_count
    group_capacities = [limit - max(usage, resident_bytes) for limit, usage in _read_memory_groups()]
    return max(0, min([psutil.virtual_memory().available, *group_capacities])) // process_count


def read_cpu_quotas() -> Iterator[int]:
    """Yield each cgroup's quota in CPUs, rounded up."""
    for directory in _list_group_directories():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # Unlimited is "max" in cgroup v2, and -1 in v1.
                quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _read_memory_groups() -> Iterator[tuple[int, int]]:
    """Yield (limit, usage by all processes) in bytes for each cgroup that has a memory limit."""
    for directory in _list_group_directories():
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # An unlimited cgroup stores "max".
                yield int((directory / name).read_text()), _read_memory_usage(directory)


def _read_memory_usage(directory: Path) -> int:
    """Exclude the page cache, which the cgroup's usage counter includes although it is reclaimable."""
    try:
        counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    except OSError:
        return 0
    names = ("anon", "shmem") if "anon" in counters else ("total_rss", "total_shmem")  # cgroup v2 or v1
    return sum(int(counters.get(name, 0)) for name in names)


def _list_group_directories() -> Iterator[Path]:
    """Yield the directories of this process's cgroups and of their ancestors."""
    with suppress(OSError):
        for line in PROCESS_CGROUPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            process_group = PurePosixPath(path.lstrip("/"))
            yield from (
                CGROUP_ROOT / controllers / group for group in (process_group, *process_group.parents)
            )
