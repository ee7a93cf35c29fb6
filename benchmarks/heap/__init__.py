"""The heap beside glibc, jemalloc, tcmalloc and mimalloc."""
