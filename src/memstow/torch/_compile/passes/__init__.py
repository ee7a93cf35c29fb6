"""Graph rewrites that save memory and leave every bit of the results unchanged."""
