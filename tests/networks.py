import torch

from acot.checkpoints.lazy_weights import LazyTensor
from acot.checkpoints.manifest import find_checkpoint, read_manifest
from acot.checkpoints.tensor_io import load_network
from acot.inference.optimization import optimize_for_inference
from acot.model.network import COMPONENTS, Network


def load_stored_network(checkpoint):
    """The network with its stored weights, without the inference optimizations of a policy."""
    directory = find_checkpoint(str(checkpoint))
    return load_network(directory, read_manifest(directory), torch.device("cpu"), torch.float32)


def build_optimized_network(network, precision="float32", steps=None, device="cpu"):
    weights = {
        name: LazyTensor(tuple(weight.shape), weight.clone) for name, weight in network.state_dict().items()
    }
    meta_network = Network(network.config, network.shape, meta_components=COMPONENTS)
    return optimize_for_inference(
        meta_network, weights, torch.device(device), precision, steps or network.config.flow_steps
    )
