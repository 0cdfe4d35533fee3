"""Whole blocks as pure functions. Parameters are flat dicts, under the official checkpoints' names."""
