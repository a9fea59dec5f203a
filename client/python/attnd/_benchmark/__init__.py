"""Timings beside PyTorch, for scripts/benchmark and `python -m attnd report`."""
