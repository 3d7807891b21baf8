"""docs/limits.md states the limits that the code enforces."""

import pkgutil
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
LIMIT_CELL_PATTERN = re.compile(r"\| (\d\S*) \|$", re.MULTILINE)
SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
# In the order of the page's rows.
CONSTANT_NAMES = [
    "rnn_track.validation.MAX_MAGNITUDE",
    "rnn_track.validation.MAX_ENTRIES",
    "rnn_track.validation.MAX_COMPONENTS",
    "rnn_track.systems.coupling.MAX_NODES",
    "rnn_track.config.factory.MAX_EDGES",
    "rnn_track.systems.delays.MAX_STAGES",
    "rnn_track.networks.features.MAX_FEATURES",
    "rnn_track.networks.features.MAX_INPUTS",
    "rnn_track.networks.features.MAX_DEGREE",
    "rnn_track.control.laws.MAX_COVARIANCE_ENTRIES",
    "rnn_track.training.samples.MAX_SAMPLES",
    "rnn_track.training.recording.MAX_RECORDING_ENTRIES",
    "rnn_track.config.commands.MAX_SEED_COUNT",
    "rnn_track.config.commands.MAX_ROUNDS",
    "rnn_track.config.commands.MAX_POPULATION",
    "rnn_track.control.sampled.plant_simulator.MAX_CONTROLLER_CALLS",
    "rnn_track.control.sampled.plant_simulator.MAX_RECORDED_ROWS",
    "rnn_track.control.sampled.history.MAX_HISTORY_ENTRIES",
    "rnn_track.control.sampled.plant_simulator.MAX_DELAY_SAMPLES",
    "rnn_track.control.sampled.plant_simulator.MAX_SUBSTEPS",
    "rnn_track.config.sweeps.MAX_MEMBERS",
    "rnn_track.config.sweeps.MAX_SWEEP_POINTS",
    "rnn_track.solve.ensemble.MAX_MEMBERS",
    "rnn_track.solve.state.MAX_STATE_SIZE",
    "rnn_track.solve.state.MAX_ELEMENTS",
    "rnn_track.solve.native.engine.MAX_HISTORY_BYTES",
    "rnn_track.solve.step_budget.MAX_DEFAULT_STEPS",
    "rnn_track.solve.events.MAX_EVENTS",
    "rnn_track.solve.gradients.saltation.MAX_FACTOR_ELEMENTS",
    "rnn_track.compiler.trace.MAX_NODES",
    "rnn_track.solve.native.jacobian.MAX_STATE_SIZE",
    "rnn_track.solve.native.jacobian.MAX_JACOBIAN_ENTRIES",
    "rnn_track.solve.eager_radau.MAX_STATE_SIZE",
    "rnn_track.stability.criteria.MAX_VARIABLES",
    "rnn_track.stability.criteria.MAX_ROWS",
    "rnn_track.stability.criteria.MAX_VERTICES",
    "rnn_track.stability.criteria.MAX_ORDER",
    "rnn_track.stability.conversion.MAX_ENTRIES",
    "rnn_track.stability.pinning.MAX_NODES",
    "rnn_track.stability.passivity.MAX_NEURONS",
    "rnn_track.sysid.io.formats.MAX_BYTES",
    "rnn_track.sysid.io.formats.MAX_LINES",
    "rnn_track.sysid.io.formats.MAX_LINE_LENGTH",
    "rnn_track.sysid.io.formats.MAX_CELLS",
    "rnn_track.sysid.io.formats.MAX_COLUMNS",
    "rnn_track.sysid.records.MAX_SIGNAL_MAGNITUDE",
    "rnn_track.sysid.checks.MAX_SIGNALS",
    "rnn_track.sysid.checks.MAX_WARMUP",
    "rnn_track.sysid.model.MAX_FORECAST_STEPS",
    "rnn_track.sysid.model.MAX_BYTES",
    "rnn_track.sysid.modular.fit.MAX_REFINEMENT_SAMPLES",
    "rnn_track.sysid.modular.fit.MAX_GENERATIONS",
    "rnn_track.sysid.modular.blocks.base.MAX_DELAY_SAMPLES",
    "rnn_track.sysid.modular.checkpoint.MAX_BYTES",
]


def parse_limit(text):
    if power := re.fullmatch(f"2([{SUPERSCRIPT_DIGITS}]+)", text):
        return 2 ** int(power[1].translate(str.maketrans(SUPERSCRIPT_DIGITS, "0123456789")))
    return float(text.replace(",", ""))


def test_documented_limits_equal_constants():
    documented = map(parse_limit, LIMIT_CELL_PATTERN.findall(PAGE.read_text("utf-8")))
    expected = {name: pkgutil.resolve_name(name) for name in CONSTANT_NAMES}
    assert dict(zip(CONSTANT_NAMES, documented, strict=True)) == expected
