"""Tuned convolutions. Importing this imports PyTorch."""
