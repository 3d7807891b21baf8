"""python -m rnn_track.certify: prove a network stable, and bracket its delay margin."""

from pathlib import Path

from omegaconf import DictConfig

from rnn_track.cli import entry_point, format_relative_path, parse_composed_config
from rnn_track.config import CertifyConfig
from rnn_track.report.directory import make_figure_names

_OUTPUTS = (
    "certificate.npz",
    "decay_rate.npz",
    "disturbance_gain.npz",
    *make_figure_names("pinning"),
)


@entry_point("certify", CertifyConfig, _OUTPUTS)
def main(cfg: DictConfig, directory: Path) -> None:
    config = parse_composed_config(CertifyConfig, cfg)

    # Imported here, so that --help and an invalid config do not wait for SciPy.
    from rnn_track.experiment.certification import run_certification
    from rnn_track.report.certificate import format_certificate_summary

    metrics = run_certification(config, directory)
    print(
        *format_certificate_summary(metrics),
        f"Directory  {format_relative_path(directory)}",
        sep="\n",
    )


if __name__ == "__main__":
    main()
