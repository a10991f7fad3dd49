"""Partitions a mix into embodiments, and assigns their positions in the shared network.

Only a different robot name, a different control frequency or a subset of the cameras makes another
embodiment. Every other difference between two datasets is an error.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations

from acot.codec.codec import Codec
from acot.codec.layout import NetworkLayout, is_wrist_camera
from acot.compatibility import Mismatch, find_mismatches, match_cameras, raise_mismatches
from acot.compatibility.check import is_same_frequency, normalize_robot
from acot.compatibility.signature import Signature
from acot.data.dataset import Dataset
from acot.errors import ConfigError
from acot.types import Embodiment

OTHER_ROBOT_HINT = "If they are different robots, set a different robot in each [[data.mix]] table."


@dataclass(frozen=True)
class DatasetGroup:
    """The datasets of one robot at one control frequency, which share statistics."""

    name: str
    camera_sets: list[list[int]]  # The dataset indices of each embodiment

    @property
    def dataset_indices(self) -> list[int]:
        return sorted(chain.from_iterable(self.camera_sets))


def group_datasets(datasets: Sequence[Dataset], signatures: Sequence[Signature]) -> list[DatasetGroup]:
    """Raise if two datasets of one robot are incompatible. The first group contains the first dataset."""
    groups = []
    robots = [normalize_robot(dataset.embodiment.robot) for dataset in datasets]
    for robot_indices in _partition_datasets(datasets, dict(enumerate(robots)), "robot"):
        widest = max(robot_indices, key=lambda index: len(datasets[index].cameras))
        _validate_robot(datasets, signatures, robot_indices, widest)
        frequencies: dict[int, float | None] = {}
        for index in robot_indices:
            fps = datasets[index].embodiment.fps
            equal = (
                other for other in frequencies.values() if fps and other and is_same_frequency(other, fps)
            )
            frequencies[index] = next(equal, fps)
        fps_partition = _partition_datasets(datasets, frequencies, "fps")
        robot = next(filter(None, (datasets[index].embodiment.robot for index in robot_indices)), "robot")
        for indices in fps_partition:
            camera_sets: dict[frozenset[str], list[int]] = {}
            for index in indices:
                cameras = match_cameras(datasets[widest].cameras, datasets[index].cameras)
                camera_sets.setdefault(frozenset(cameras), []).append(index)
            suffix = f":{frequencies[indices[0]]:g}hz" if len(fps_partition) > 1 else ""
            groups.append(DatasetGroup(robot + suffix, list(camera_sets.values())))
    return groups


def build_layouts(
    groups: Sequence[DatasetGroup],
    embodiments: Sequence[Embodiment],
    parent: Codec | None,
    parent_groups: Sequence[Sequence[Codec]],
) -> list[list[NetworkLayout]]:
    """One layout per camera set of each group. `embodiments` has one entry per dataset.

    The layouts extend that of `parent`, so that its weights keep their meaning. `parent_groups` has, for each
    group, the parent's codecs of the same robot.
    """
    slot_cameras = list(parent.slot_cameras if parent else ())
    inherited = parent.layout if parent else None
    group_count = inherited.group_count if inherited else int(any(parent_groups))
    group_indices: dict[int, int] = {}
    for position in sorted(  # A group with the parent's control frequency has priority for its index.
        range(len(groups)),
        key=lambda position: (
            not any(
                is_same_frequency(codec.embodiment.fps, embodiments[groups[position].dataset_indices[0]].fps)
                for codec in parent_groups[position]
            )
        ),
    ):
        indices = {codec.group_index for codec in parent_groups[position]} - set(group_indices.values())
        group_indices[position] = min(indices, default=group_count)
        group_count += not indices

    placements = []
    for group, parent_codecs in zip(groups, parent_groups, strict=True):
        slots = {
            camera: slot
            for codec in parent_codecs
            for camera, slot in zip(codec.embodiment.cameras, codec.camera_indices, strict=True)
        }
        camera_sets = [embodiments[indices[0]].cameras for indices in group.camera_sets]
        camera_indices = {
            cameras: _assign_slots(cameras, slots, slot_cameras)
            for cameras in sorted(camera_sets, key=len, reverse=True)
        }
        suffixes = [f":{'+'.join(cameras)}" if len(camera_sets) > 1 else "" for cameras in camera_sets]
        placements.append(
            [
                (re.sub(r"[^\w.:+-]+", "_", group.name + suffix), camera_indices[cameras])
                for cameras, suffix in zip(camera_sets, suffixes, strict=True)
            ]
        )
    names = [name for name, _ in chain.from_iterable(placements)]
    if len(set(names)) < len(names):
        raise ConfigError(f"The embodiments' names are not unique: {', '.join(names)}. Change data.robot.")
    sources: list[Embodiment | NetworkLayout] = [*embodiments, *filter(None, [inherited])]
    state_dim = max(source.state_dim for source in sources)
    action_dim = max(source.action_dim for source in sources)
    shared = tuple(slot_cameras), group_count, state_dim, action_dim
    return [
        [NetworkLayout(name, indices, group_indices[position], *shared) for name, indices in group_placements]
        for position, group_placements in enumerate(placements)
    ]


def _assign_slots(cameras: Sequence[str], slots: dict[str, int], slot_cameras: list[str]) -> tuple[int, ...]:
    """Return each camera's slot. Extends `slots`, those of its group, and `slot_cameras`, those of all."""
    assigned = {camera: slots[name] for name, camera in match_cameras(slots, cameras).items()}
    for name, camera in match_cameras(slot_cameras, cameras).items():
        if camera not in assigned and slot_cameras.index(name) not in slots.values():
            assigned[camera] = slots[camera] = slot_cameras.index(name)
    for camera in cameras:
        if camera in assigned:
            continue
        # Robots share slots, since an absent camera also costs compute. Augmentation is per slot.
        unused_slots = (
            slot
            for slot, name in enumerate(slot_cameras)
            if slot not in slots.values() and is_wrist_camera(name) == is_wrist_camera(camera)
        )
        assigned[camera] = slots[camera] = next(unused_slots, len(slot_cameras))
        if assigned[camera] == len(slot_cameras):
            slot_cameras.append(camera)
    return tuple(assigned[camera] for camera in cameras)


def _partition_datasets(
    datasets: Sequence[Dataset], values: Mapping[int, object], key: str
) -> list[list[int]]:
    """Group dataset indices by value. An unknown value is allowed only if all others are equal."""
    known_values = list(dict.fromkeys(filter(None, values.values())))
    if len(known_values) <= 1:
        return [list(values)]
    for index, value in values.items():
        if not value:
            raise ConfigError(
                f"{datasets[index].path} does not record its {key}, and the mix has several "
                f"({', '.join(map(str, known_values))}). Set {key} in its [[data.mix]] table."
            )
    return [[index for index in values if values[index] == value] for value in known_values]


def _validate_robot(
    datasets: Sequence[Dataset], signatures: Sequence[Signature], indices: Sequence[int], widest: int
) -> None:
    """Compare all pairs, because the first dataset may not specify a property on which two others differ."""
    for earlier, later in combinations(indices, 2):
        mismatches = [
            mismatch
            for mismatch in find_mismatches(signatures[earlier], signatures[later])
            if mismatch.kind not in ("cameras", "fps")
        ]
        if widest in (earlier, later):
            cameras = datasets[earlier].cameras, datasets[later].cameras
            matches = match_cameras(*cameras)
            if len(matches) < min(map(len, cameras)):  # Neither is a subset, so a name may be misspelled.
                mismatches += [
                    Mismatch("cameras", f"there is no camera '{name}'")
                    for name in cameras[0]
                    if name not in matches
                ]
                mismatches += [
                    Mismatch("cameras", f"it also has the camera '{name}'")
                    for name in cameras[1]
                    if name not in matches.values()
                ]
        prefix = f"{datasets[later].path} cannot be mixed with {datasets[earlier].path}"
        has_other_joints = any(mismatch.kind == "names" for mismatch in mismatches)
        raise_mismatches(mismatches, "dataset", prefix, OTHER_ROBOT_HINT if has_other_joints else "")
