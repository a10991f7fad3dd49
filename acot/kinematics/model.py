"""Loads a robot's MJCF or URDF model with MuJoCo."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

import mujoco
import numpy as np

from acot.errors import ConfigError

MAX_MODEL_BYTES = 16 * 2**20
MESH_SUFFIXES = (".stl", ".obj")
# Only kinematics are needed, so every link stays a body, and has a placeholder inertia.
URDF_COMPILER = {"fusestatic": "false", "boundmass": "1", "boundinertia": "1", "inertiafromgeom": "false"}


class Coupling(NamedTuple):
    """A mimic joint's position is `offset + multiplier * source`."""

    source_name: str
    multiplier: float
    offset: float


class MeshFile(NamedTuple):
    uri: str
    path: Path | None  # None if the file is missing, or is neither STL nor OBJ
    scale: np.ndarray  # [3]


@dataclass(frozen=True)
class RobotModel:
    path: Path
    mujoco_model: mujoco.MjModel
    couplings: dict[str, Coupling]  # By the mimic joint's name
    mesh_files: dict[str, MeshFile] = field(default_factory=dict)  # A URDF's meshes, by placeholder geom

    def list_ancestors(self, body_id: int) -> list[int]:
        """The body IDs from the world to `body_id`, inclusive."""
        return [*self.list_ancestors(self.mujoco_model.body_parentid[body_id]), body_id] if body_id else [0]

    def compute_coupling_map(self, joint_ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """A matrix [nq, J] and an offset [nq] that map the positions of `joint_ids` to MuJoCo's qpos."""
        model = self.mujoco_model
        matrix, offset = np.zeros((model.nq, len(joint_ids))), model.qpos0.copy()
        addresses = model.jnt_qposadr[joint_ids]
        matrix[addresses, np.arange(len(joint_ids))], offset[addresses] = 1, 0
        for _ in self.couplings:  # A mimic joint can be the source of another.
            for name, coupling in self.couplings.items():
                target, source = model.joint(name).qposadr[0], model.joint(coupling.source_name).qposadr[0]
                if target not in addresses:
                    matrix[target] = coupling.multiplier * matrix[source]
                    offset[target] = coupling.offset + coupling.multiplier * offset[source]
        return matrix, offset


def load_model(path: Path) -> RobotModel:
    """The root element decides the format, whatever the file's suffix."""
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise ConfigError(f"{path} exceeds {MAX_MODEL_BYTES >> 20} MiB. Expected an MJCF or URDF file.")
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        if any("xacro" in element.tag or "${" in str(element.attrib) for element in root.iter()):
            raise ConfigError(
                f"{path} has xacro macros. Expand them with `xacro {path.name} > robot.urdf`, "
                "and set model to the result."
            )
        if root.tag not in ("robot", "mujoco"):
            raise ValueError(f"the root element is <{root.tag}>, expected <robot> or <mujoco>")
        return _load_urdf(path, root) if root.tag == "robot" else _load_mjcf(path)
    except OSError as error:
        raise ConfigError(f"The model {path} cannot be read: {error.strerror}.") from None
    except (ElementTree.ParseError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"{path} is not a valid MJCF or URDF model: {cause}.") from None


def read_mesh_vertices(path: Path) -> np.ndarray:
    """The vertices [N, 3] of an STL or OBJ file. MuJoCo's own reader rejects ASCII and large STL files."""
    content = path.read_bytes()
    triangle = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attributes", "<u2")])
    if len(content) == 84 + int.from_bytes(content[80:84], "little") * triangle.itemsize:
        return np.frombuffer(content, triangle, offset=84)["vertices"].reshape(-1, 3).astype(float)
    pattern = rb"^[ \t]*v(?:ertex)?" + rb"[ \t]+([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)" * 3
    return np.array(re.findall(pattern, content, re.MULTILINE), float).reshape(-1, 3)


def _load_mjcf(path: Path) -> RobotModel:
    model, couplings = mujoco.MjSpec.from_file(str(path)).compile(), {}
    for index in np.flatnonzero((model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & (model.eq_obj2id >= 0)):
        target, source = model.joint(model.eq_obj1id[index]), model.joint(model.eq_obj2id[index])
        offset, multiplier = model.eq_data[index, :2]  # Relative to both joints' reference positions
        offset += target.qpos0[0] - multiplier * source.qpos0[0]
        couplings[target.name] = Coupling(source.name, multiplier, offset)
    return RobotModel(path, model, couplings)


def _load_urdf(path: Path, root: ElementTree.Element) -> RobotModel:
    robot, mesh_files = ElementTree.Element("robot", name="robot"), {}
    ElementTree.SubElement(ElementTree.SubElement(robot, "mujoco"), "compiler", URDF_COMPILER)
    for link in root.findall("link"):
        stripped_link = ElementTree.SubElement(robot, "link", name=link.get("name", ""))
        for index, shape in enumerate(link.findall("collision") or link.findall("visual")):
            name = f"{link.get('name')}/{index}"
            collision = ElementTree.SubElement(stripped_link, "collision", name=name)
            collision.extend(shape.findall("origin") + shape.findall("geometry"))
            if (mesh := collision.find("geometry/mesh")) is not None:
                uri, scale = mesh.get("filename", ""), np.array(mesh.get("scale", "1").split(), float)
                mesh_files[name] = MeshFile(uri, _find_mesh(path, uri), np.broadcast_to(scale, 3))
                mesh.tag, mesh.attrib = "sphere", {"radius": "0.001"}
    couplings = {}
    for joint in root.findall("joint"):
        robot.append(joint)
        if (mimic := joint.find("mimic")) is not None:
            joint.remove(mimic)  # Older MuJoCo ignores it, and newer MuJoCo warns about some.
            multiplier, offset = float(mimic.get("multiplier", 1)), float(mimic.get("offset", 0))
            if joint.get("type") != "fixed":
                couplings[joint.get("name", "")] = Coupling(mimic.get("joint", ""), multiplier, offset)
    model = mujoco.MjModel.from_xml_string(ElementTree.tostring(robot, "unicode"))
    for name, coupling in couplings.items():
        if mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, coupling.source_name) < 0:
            raise ValueError(f"'{name}' mimics '{coupling.source_name}', which is not a movable joint")
    return RobotModel(path, model, couplings, mesh_files)


def _find_mesh(model_path: Path, uri: str) -> Path | None:
    """A package:// URI is resolved against the model's parent directories, with and without the package."""
    scheme, _, location = unquote(uri).rpartition("://")
    directories, locations = [model_path.parent], [location]
    if scheme == "package":
        directories = list(model_path.resolve().parents)
        locations.append(location.partition("/")[2])
    candidates = (directory / location for directory in directories for location in locations)
    return next(
        (file for file in candidates if file.suffix.lower() in MESH_SUFFIXES and file.is_file()), None
    )
