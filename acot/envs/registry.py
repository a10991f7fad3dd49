"""The registry of suites. Only workers import a suite, so each simulator can have its own environment."""

from collections.abc import Callable

from acot.envs.protocol import Suite
from acot.registry import Interface, Registry

BUILT_IN_TARGET = "acot.envs.built_in:BuiltInSuite"
LIBERO_TARGET = "acot.envs.libero:LiberoSuite"
LIBERO_PLUS_TARGET = "acot.envs.libero_plus:LiberoPlusSuite"
VLABENCH_TARGET = "acot.envs.vlabench:VlabenchSuite"


class SuiteRegistry(Registry[Callable[..., Suite]]):
    """Resolves `gym:ID` to the entry "gym", although it may have the form MODULE:ATTRIBUTE."""

    def __contains__(self, name: str) -> bool:
        return super().__contains__(_get_entry_name(name))

    def get_target(self, name: str) -> str:
        return super().get_target(_get_entry_name(name))

    def is_plugin(self, name: str) -> bool:
        return _get_entry_name(name) not in self.built_in


def _get_entry_name(name: str) -> str:
    return "gym" if name.startswith("gym:") else name


SUITES = SuiteRegistry(
    "suite",
    "acot.envs",
    {
        "pick": BUILT_IN_TARGET,
        "long": BUILT_IN_TARGET,
        "robust": BUILT_IN_TARGET,
        "libero": LIBERO_TARGET,
        "libero_spatial": LIBERO_TARGET,
        "libero_object": LIBERO_TARGET,
        "libero_goal": LIBERO_TARGET,
        "libero_10": LIBERO_TARGET,
        "libero_plus": LIBERO_PLUS_TARGET,
        "vlabench": VLABENCH_TARGET,
        "metaworld_mt10": "acot.envs.metaworld:MetaWorldSuite",
        "gym": "acot.envs.gym.suite:GymSuite",
    },
    Interface("a Suite class", callable),
)
# Suites whose public datasets have unreliable metadata, and the substrings accepted as the robot's name
ROBOT_LABELS = dict.fromkeys(
    (LIBERO_TARGET, LIBERO_PLUS_TARGET, VLABENCH_TARGET), ("franka", "panda", "libero", "vlabench")
)


def is_built_in_suite(name: str) -> bool:
    """Whether the suite runs on the built-in arm."""
    return SUITES.get_target(name) == BUILT_IN_TARGET
