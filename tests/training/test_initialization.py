"""Weight initialization from an acot checkpoint."""

import shutil

import pytest
import torch
from torch.overrides import TorchFunctionMode

import acot
from acot.config import Config
from acot.training.trainer import train
from tests.conftest import build_small_config
from tests.data.builders import write_acot_episode
from tests.networks import load_stored_network
from tests.training.runs import LORA_SETTINGS, build_toy_config, create_train_state, read_checkpoint_tensors


class RandomValueCounter(TorchFunctionMode):
    """Counts the random values that torch generates outside the meta device."""

    value_count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if any(word in function.__name__ for word in ("rand", "normal", "uniform", "orthogonal")):
            self.value_count += 0 if result.is_meta else result.numel()
        return result


@pytest.fixture(scope="module")
def baseline_checkpoint(demonstrations, tmp_path_factory):
    """A checkpoint with the pi0.5 architecture: no EAR and no IAR."""
    return train(
        build_toy_config(demonstrations, tmp_path_factory.mktemp("baseline"), {"reasoners": False})
    ).checkpoint


def build_finetune_config(data, output_directory, start, model=None, **train):
    return Config(
        data={"path": data},
        model=model or {},
        train={"out": output_directory, "start": start, "steps": 1} | train,
    )


def test_fine_tune_loads_every_tensor_without_random_draws(demonstrations, trained_run, tmp_path):
    with RandomValueCounter() as counter:
        state, _ = create_train_state(build_finetune_config(demonstrations, tmp_path, f"{trained_run}@4"))
        stored_network = load_stored_network(f"{trained_run}@4")
    assert counter.value_count == 0
    torch.testing.assert_close(state.network.state_dict(), stored_network.state_dict(), atol=0, rtol=0)


def test_ear_is_initialized_from_head(demonstrations, baseline_checkpoint, tmp_path, caplog):
    with RandomValueCounter() as counter:
        config = build_finetune_config(demonstrations, tmp_path, baseline_checkpoint)
        network = create_train_state(config)[0].network
    torch.testing.assert_close(
        network.ear.state_dict(), load_stored_network(baseline_checkpoint).head.state_dict(), atol=0, rtol=0
    )
    assert network.ear.out.weight.data_ptr() != network.head.out.weight.data_ptr()
    new_count = sum(
        weight.numel() for component in (network.iar, network.agp) for weight in component.parameters()
    )
    assert 0 < counter.value_count <= 2 * new_count
    assert all(
        text in caplog.text for text in ("Loaded: vision encoder", "EAR copied from the head", "New: IAR")
    )


def test_resized_ear_copies_overlapping_weights(demonstrations, baseline_checkpoint, tmp_path):
    network = create_train_state(
        build_finetune_config(demonstrations, tmp_path, baseline_checkpoint, {"ear_mlp": 5})
    )[0].network
    ear_weight, head_weight = (expert.layers[0].gate_up.weight for expert in (network.ear, network.head))
    assert ear_weight.equal(torch.cat([head_weight[:5], head_weight[11:16]]))


def test_new_embodiment_resizes_only_embodiment_tensors(trained_run, tmp_path, caplog):
    data = write_acot_episode(tmp_path / "data/a.h5")
    config = build_finetune_config(data, tmp_path / "run", trained_run)
    config = config.model_copy(
        update={"data": config.data.model_copy(update={"instruction": "pick a banana"})}
    )
    parent, network = acot.load(trained_run), create_train_state(config)[0].network
    assert "Resized:" in caplog.text
    assert network.head.layers[1].down.weight.equal(
        load_stored_network(trained_run).head.layers[1].down.weight
    )
    assert network.backbone.words.weight[:-2].equal(load_stored_network(trained_run).backbone.words.weight)
    policy = acot.load(train(config).checkpoint)
    assert policy.codec.tokenizer.words == (*parent.codec.tokenizer.words, "a", "banana")
    assert policy.embodiment.action_dim == 2


def test_resume_does_not_read_pretrained_weights(demonstrations, baseline_checkpoint, tmp_path):
    start = shutil.copytree(baseline_checkpoint, tmp_path / "start")
    train(
        build_finetune_config(
            demonstrations, tmp_path / "uninterrupted", start, steps=2, save_every=1, batch_size=2
        )
    )
    run = shutil.copytree(
        tmp_path / "uninterrupted", tmp_path / "run", ignore=shutil.ignore_patterns("step-*2")
    )
    shutil.rmtree(start)
    train(build_finetune_config(demonstrations, run, start, steps=2, save_every=1, batch_size=2), resume=True)
    torch.testing.assert_close(
        read_checkpoint_tensors(run), read_checkpoint_tensors(tmp_path / "uninterrupted"), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"backbone": "tiny"}, "model.backbone is 'tiny', but .* has 'pi05'"),
        ({"rope_base": 5}, "model.rope_base"),
        ({"head_mlp": 20}, r"head.layers.0.gate_up.weight is \[22, 8\], not \[40, 8\]"),
        ({"vision_depth": 2}, "backbone.vision.layers.1.up.weight is missing"),
    ],
)
def test_fine_tune_rejects_conflicting_model_settings(
    demonstrations, baseline_checkpoint, tmp_path, model, message
):
    with pytest.raises(acot.AcotError, match=message):
        train(build_finetune_config(demonstrations, tmp_path, baseline_checkpoint, model))


def test_missing_pretrained_weights_are_reported_before_data(tmp_path):
    with pytest.raises(acot.AcotError, match="nowhere: no such"):
        train(build_finetune_config(tmp_path / "missing-data", tmp_path, tmp_path / "nowhere"))


def test_tiny_backbone_supports_lora_except_in_vision(demonstrations, trained_run, tmp_path):
    assert train(
        build_small_config(demonstrations, tmp_path, start=trained_run, steps=2, **LORA_SETTINGS)
    ).finished
    with pytest.raises(acot.AcotError, match="does not support LoRA"):
        train(build_small_config(demonstrations, tmp_path / "other", lora=["vision"]))


def test_train_rejects_checkpoint_as_output_directory(demonstrations, baseline_checkpoint):
    with pytest.raises(acot.AcotError, match="is a checkpoint"):
        train(build_finetune_config(demonstrations, baseline_checkpoint, baseline_checkpoint), resume=True)


def test_iar_initializes_missing_queries(demonstrations, tmp_path):
    start = train(build_toy_config(demonstrations, tmp_path / "old", {"iar": "pooling"}, steps=1)).checkpoint
    config = build_finetune_config(demonstrations, tmp_path / "new", start, {"iar": "query"})
    assert create_train_state(config)[0].network.iar.queries.std() > 0.5


def test_freezing_random_weights_logs_warning(demonstrations, tmp_path, caplog):
    create_train_state(build_toy_config(demonstrations, tmp_path, **LORA_SETTINGS))
    assert "freeze are random" in caplog.text
