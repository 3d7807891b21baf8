"""Figures, drawn from arrays alone. No module here imports a loop, a model or a config."""
