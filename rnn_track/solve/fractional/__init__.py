"""Caputo derivatives: implicit collocation steps, with the memory as a sum of exponentials."""
