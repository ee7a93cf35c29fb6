"""Builds the hooks that route PyTorch's allocations to memstow, and installs them."""
