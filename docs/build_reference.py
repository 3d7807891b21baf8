"""python -m docs.build_reference: generate the API reference from the docstrings."""

from pathlib import Path

import pdoc
import pdoc.render

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "build" / "api"
PUBLIC_MODULES = (
    "analysis",
    "cli",
    "config",
    "control",
    "control.sampled",
    "errors",
    "experiment",
    "experiment.baselines",
    "experiment.ensemble",
    "experiment.members",
    "experiment.robust_tuning",
    "experiment.tuning",
    "networks",
    "report.files",
    "report.run",
    "report.style",
    "report.trajectory",
    "solve",
    "stability",
    "sysid",
    "systems",
    "train",
    "training.offline",
    "training.online",
    "training.recording",
)


def main():
    pdoc.render.configure(docformat="google", show_source=False)
    modules = [f"rnn_track.{name}" for name in PUBLIC_MODULES]
    pdoc.pdoc(*modules, output_directory=OUTPUT_DIRECTORY)
    print(f"API reference: {OUTPUT_DIRECTORY / 'index.html'}")


if __name__ == "__main__":
    main()
