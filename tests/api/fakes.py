import threading
from dataclasses import replace

import numpy as np

import acot

HORIZON = 10


def make_embodiment(kind="position", fps=50):
    actions = (acot.Dimension("joint", "rad", kind, 0), acot.Dimension("gripper", "m", "gripper", 1))
    return acot.Embodiment("arm", ("joint", "gripper"), actions, ("front",), fps)


def make_observation(joint=0.0, **changes):
    observation = acot.Observation({"front": np.zeros((4, 4, 3), np.uint8)}, np.array([joint, 0.5]), "wave")
    return replace(observation, **changes)


class RampPolicy:
    """Each action advances the joint by 1 from the state. It plans only while `is_released` is set."""

    def __init__(self, embodiment=None):
        self.embodiment, self.requests = embodiment or make_embodiment(), []
        self.is_released = threading.Event()
        self.is_released.set()

    def plan_batch(self, requests):
        assert self.is_released.wait(30)
        self.requests += requests
        return [acot.Plan(self.compute_chunk(request)[None], np.arange(HORIZON)) for request in requests]

    def compute_chunk(self, request):
        chunk = np.tile(request.observation.state, (HORIZON, 1))
        chunk[:, 0] += np.arange(1, HORIZON + 1)
        return chunk


class ConstantPolicy:
    def __init__(self, embodiment, result):
        self.embodiment, self.result = embodiment, result

    def plan_batch(self, requests):
        return [self.result for _ in requests]
