"""Allocators as Python sees them. Knows no framework."""
