import logging

import pytest

from acot.training.metrics import MetricsLogger


@pytest.fixture(autouse=True)
def capture_info_logs(caplog):
    caplog.set_level(logging.INFO, "acot")


@pytest.fixture(scope="module")
def disable_plots():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetricsLogger, "plot_losses", lambda self: None)
        yield
