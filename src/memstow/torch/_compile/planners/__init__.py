"""Finds the plan for each call of a graph."""
