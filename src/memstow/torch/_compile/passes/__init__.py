"""Graph rewrites that save memory. All but cross_entropy.py leave every bit of the results alone."""
