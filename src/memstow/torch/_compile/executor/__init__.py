"""Runs a compiled graph on each call, forward and backward."""
