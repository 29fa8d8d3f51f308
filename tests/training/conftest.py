"""Fixtures for the tests that run TensorFlow in their own process."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def configured_tensorflow():
    """Configure TensorFlow as a worker does. That disables Grappler, which would take longer than most tests."""
    from pipeline.training.device import configure_device

    configure_device(1, None)


@pytest.fixture(scope="module")
def module_store(tmp_path_factory):
    """Return a store that one module's tests share, so that each data set is prepared once."""
    return tmp_path_factory.mktemp("store")
