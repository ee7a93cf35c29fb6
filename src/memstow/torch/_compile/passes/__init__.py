"""Graph rewrites that save memory. All but cross_entropy.py keep every bit of the results."""
