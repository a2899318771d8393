import pytest


@pytest.fixture(scope="session")
def rig(tiny_model, tmp_path_factory):
    """Shared, with a budget so small that most requests take several passes."""
    from tests.worker.harness import Rig

    return Rig(tiny_model, tmp_path_factory.mktemp("rig"), micro_batch_tokens=48)


@pytest.fixture
def fresh_memory_is_nan():
    """So that reading what was never written shows."""
    import torch

    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
