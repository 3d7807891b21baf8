import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from rnn_track.cli import CONF
from rnn_track.config.factory import instantiate_targets


@pytest.fixture(scope="session")
def make_system():
    """Return a function that builds a named option of the `system` config group, with overrides."""

    def build_system(name, **overrides):
        with initialize_config_dir(str(CONF)):
            config = OmegaConf.to_container(compose("certify", [f"system={name}"]).system)
        return instantiate_targets(config | overrides, "system", {})

    return build_system
