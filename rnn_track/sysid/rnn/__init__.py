"""The continuous-time recurrent model, its linear special case, and their fit."""
