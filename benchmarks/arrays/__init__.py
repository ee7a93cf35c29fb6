"""NumPy programs under NumPy's own allocator, tcmalloc and memstow."""
