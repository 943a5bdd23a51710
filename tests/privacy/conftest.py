import pytest
import torch

from tests.models.studies import save_transformer


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """A `model` section for the probe on a tiny random encoder."""
    folder = tmp_path_factory.mktemp("dinov2")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        save_transformer("dinov2", folder)
    return {"backbone": "probe", "weights": str(folder)}
