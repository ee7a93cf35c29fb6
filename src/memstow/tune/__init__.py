"""Picks the fastest algorithm that fits a workspace limit. Knows no framework."""
