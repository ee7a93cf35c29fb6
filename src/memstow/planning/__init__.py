"""Lifetimes in, offsets out. Knows no file format and no framework."""
