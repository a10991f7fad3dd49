"""The objects of the built-in suites, as MJCF."""

from dataclasses import dataclass

import numpy as np

BOWL_RADIUS = 0.055

COLORS = {
    "red": "0.9 0.1 0.1",
    "green": "0.1 0.75 0.2",
    "blue": "0.1 0.3 0.95",
    "yellow": "0.98 0.9 0.1",
    "purple": "0.65 0.15 0.8",
    "orange": "1 0.5 0.05",
}

# (height of the grasp point in meters, geoms relative to that point). Each object weighs 40 g.
SHAPES = {
    "cube": (0.0175, ['type="box" size="0.0175 0.0175 0.0175" mass="0.04"']),
    "ball": (0.02, ['type="sphere" size="0.02" mass="0.04"']),
    "can": (0.026, ['type="cylinder" size="0.018 0.026" mass="0.04"']),
    "doll": (
        0.024,
        [
            'type="box" pos="0 0 -0.02" size="0.015 0.016 0.004" mass="0.018"',
            'type="capsule" fromto="0 0 -0.008 0 0 0.002" size="0.015" mass="0.015"',
            'type="capsule" fromto="0 -0.017 0.009 0 0.017 0.009" size="0.005" mass="0.002"',
            'type="sphere" pos="0 0 0.026" size="0.012" mass="0.005"',
        ],
    ),
}


@dataclass(frozen=True)
class SceneObject:
    """An object on the table at (x, y) meters, rotated by `yaw` degrees."""

    color: str
    shape: str
    x: float
    y: float
    yaw: float

    @property
    def name(self) -> str:
        return f"{self.color} {self.shape}"

    @property
    def rest_height(self) -> float:
        return SHAPES[self.shape][0]

    def build_xml(self) -> str:
        geoms = "".join(f'<geom {geom} rgba="{COLORS[self.color]} 1"/>' for geom in SHAPES[self.shape][1])
        pose = f'pos="{self.x} {self.y} {self.rest_height}" euler="0 0 {self.yaw}"'
        return f'<body name="{self.name}" childclass="object" {pose}><freejoint/>{geoms}</body>'


@dataclass(frozen=True)
class Bowl:
    """A white octagonal bowl, fixed to the table at (x, y) meters."""

    x: float
    y: float

    def contains_point(self, position: np.ndarray) -> bool:
        """Whether an object at `position` [3] is inside, possibly on top of another object."""
        return bool(np.hypot(position[0] - self.x, position[1] - self.y) < BOWL_RADIUS and position[2] < 0.07)

    def build_xml(self) -> str:
        half_width = (BOWL_RADIUS + 0.003) * np.tan(np.pi / 8)
        walls = "".join(
            f'<geom type="box" size="0.003 {half_width} 0.014" euler="0 0 {np.degrees(angle)}" '
            f'rgba="1 1 1 1" pos="{BOWL_RADIUS * np.cos(angle)} {BOWL_RADIUS * np.sin(angle)} 0.014"/>'
            for angle in np.arange(8) * np.pi / 4
        )
        # The floor has no collisions: objects rest on the table.
        floor = (
            f'<geom type="cylinder" size="{BOWL_RADIUS + 0.002} 0.001" rgba="1 1 1 1" '
            'contype="0" conaffinity="0"/>'
        )
        return f'<body name="bowl" pos="{self.x} {self.y} 0">{floor}{walls}</body>'
