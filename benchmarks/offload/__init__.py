"""Jobs that are larger than their containers."""
