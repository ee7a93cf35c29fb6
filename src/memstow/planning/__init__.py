"""Turns buffer lifetimes into offsets in an arena. Knows no file format and no framework."""
