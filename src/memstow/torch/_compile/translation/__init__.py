"""Turns a traced graph into a Program."""
