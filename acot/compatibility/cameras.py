"""Matches cameras by name, and compares their orientation."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from acot.compatibility.mismatch import Mismatch
from acot.compatibility.orientation import find_rotations
from acot.compatibility.signature import DataSummary, Signature
from acot.types import Request

CAMERA_PREFIX = re.compile(r"^(observation[./])?(images?[./])?")
# Each tuple lists one camera's names in clients and datasets. "wrist" never matches a left or right wrist.
CAMERA_SYNONYMS = (
    ("image", "front", "agentview", "agentview_rgb", "agentview_image", "pixels"),
    ("wrist_image", "wrist", "eye_in_hand", "eye_in_hand_rgb", "robot0_eye_in_hand_image", "image2"),
    ("top_head", "head", "cam_high"),
    ("hand_left", "cam_left_wrist"),
    ("hand_right", "cam_right_wrist"),
    ("exterior_image_1_left", "exterior_1_left"),
    ("exterior_image_2_left", "exterior_2_left"),
    ("wrist_image_left", "wrist_left"),
)


def match_cameras(
    required: Collection[str], available: Collection[str], use_synonyms: bool = True
) -> dict[str, str]:
    """Map each `required` camera to an `available` one, in order. Cameras without a unique match are omitted.

    Names match exactly, or without a prefix such as `observation.images.`, or by CAMERA_SYNONYMS.
    """
    normalizers: list[Callable[[str], str]] = [str, _strip_prefix, _get_canonical_name]
    matches = {}
    for camera in required:
        for normalize in normalizers if use_synonyms else normalizers[:2]:
            key = normalize(camera)
            candidates = [name for name in available if normalize(name) == key]
            if len(candidates) == 1 and sum(normalize(name) == key for name in required) == 1:
                matches[camera] = candidates[0]
                break
    return matches


def match_signature_cameras(expected: Signature, actual: Signature) -> dict[str, str]:
    """Synonyms are disabled for an arm, because the user chooses its camera names."""
    return match_cameras(expected.embodiment.cameras, actual.embodiment.cameras, actual.limits is None)


def rename_cameras(request: Request, cameras: Mapping[str, str]) -> Request:
    """Rename the request's images to the policy's camera names, as returned by `validate_compatibility`."""
    images = request.observation.images
    renamed = {camera: images[name] for camera, name in cameras.items() if name in images}
    return replace(request, observation=replace(request.observation, images=renamed))


def compare_cameras(expected: Signature, actual: Signature) -> Iterator[Mismatch]:
    matches = match_signature_cameras(expected, actual)
    for camera in expected.embodiment.cameras:
        if camera not in matches:
            yield Mismatch("cameras", f"there is no camera '{camera}'")
            continue
        reference, image = expected.summary.images.get(camera), actual.summary.images.get(matches[camera])
        angles = find_rotations(reference, image) if reference and image else ()
        # Two angles mean that only the aspect ratios differ, which is allowed between datasets in a mix.
        if len(angles) == 1 or (angles and expected.source == "policy"):
            yield Mismatch(
                "orientation",
                f"the image of '{matches[camera]}' needs a counterclockwise rotation by "
                f"{' or '.join(map(str, angles))} degrees",
            )


def summarize_mix(signatures: Sequence[Signature]) -> DataSummary:
    """The first dataset's summary, without the cameras that are portrait in one and landscape in another."""
    summary = signatures[0].summary
    images = dict(summary.images)
    for signature in signatures[1:]:
        for camera, name in match_signature_cameras(signatures[0], signature).items():
            image = signature.summary.images.get(name)
            if camera in images and image and find_rotations(images[camera], image):
                del images[camera]
    return replace(summary, images=images)


def _strip_prefix(camera: str) -> str:
    return CAMERA_PREFIX.sub("", camera)


def _get_canonical_name(camera: str) -> str:
    name = _strip_prefix(camera)
    return next((synonyms[0] for synonyms in CAMERA_SYNONYMS if name in synonyms), name)
