"""Follows a PyTorch program for `memstow run --report`, and changes nothing that it computes."""
