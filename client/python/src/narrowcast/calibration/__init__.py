"""Calibrated quantization and evaluation of PyTorch models: the `narrowcast-torch` command."""
