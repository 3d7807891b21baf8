"""The output directory of a command: trajectory, metrics, figures and TensorBoard events."""
