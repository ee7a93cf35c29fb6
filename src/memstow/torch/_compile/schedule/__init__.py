"""Measures kernels, and chooses for each input shape which to run, in what order and how often."""
