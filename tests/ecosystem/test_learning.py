"""A policy that is trained from scratch follows its instruction."""

import acot
from acot.config import Config
from acot.envs.record import record_demonstrations
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.dataset import open_evaluation_dataset
from acot.evaluation.open_loop import compute_open_loop_metrics
from acot.evaluation.runner import evaluate_suite
from acot.training.trainer import train


def test_training_learns_to_pick_named_object(tmp_path):
    """Train from scratch, and evaluate on new scenes. Ignoring the instruction gives at most 1/3 success."""
    tasks = ["pick the red cube", "pick the blue ball"]
    record_demonstrations("pick", tasks, tmp_path / "data", range(500), seed=0)
    recipe = {"optimizer": "soap", "learning_rate": 2e-3, "betas": (0.9, 0.99), "steady_fraction": 0.5}
    settings = {"out": tmp_path, "steps": 800, "save_every": 800} | recipe
    result = train(Config(data={"path": tmp_path / "data"}, model={"predicts": "rows"}, train=settings))
    policy = acot.load(result.checkpoint)
    evaluation_config = SuiteEvaluationConfig(
        "pick", tasks=tasks, episodes=60, seed=1, monitor=False, fail_fast=True
    )
    assert evaluate_suite(policy, evaluation_config).interval[0] > 0.4
    dataset = open_evaluation_dataset(tmp_path / "data", policy.manifest)
    errors = compute_open_loop_metrics(policy, dataset, dataset.held_out_indices, seed=0)
    assert errors.action_rmse < 0.5 * errors.baseline_rmse
