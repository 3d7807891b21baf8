"""Checks of config sections whose keys depend on a function's signature."""

import pytest

from rnn_track.config.factory import instantiate_targets
from rnn_track.errors import InputError
from rnn_track.experiment.dead_time import DeadTimeExperiment


@pytest.mark.parametrize("experiment", ["dead_time", "dead_time_pid"])
@pytest.mark.parametrize("section", ["fit", "step_test", "pid"])
def test_an_unknown_trial_key_is_refused_even_in_an_unused_section(
    compose_config, experiment, section
):
    config = compose_config(f"experiment={experiment}")
    config["trial"][section]["misspelled"] = 1
    with pytest.raises(InputError, match=rf"trial\.{section}\.misspelled"):
        DeadTimeExperiment(config)


def test_the_edge_limit_uses_the_meaning_of_m_in_each_generator():
    def generate_graph(name, **sizes):
        return instantiate_targets({"_target_": f"networkx.{name}", **sizes}, "graph", {"seed": 0})

    assert generate_graph("gnm_random_graph", n=2000, m=6000).number_of_edges() == 6000
    with pytest.raises(InputError, match="10,000,001 edges"):
        generate_graph("gnm_random_graph", n=5000, m=10_000_001)
    with pytest.raises(InputError, match="12,000,000 edges"):
        generate_graph("barabasi_albert_graph", n=6000, m=2000)
