"""Compares `memstow.fit` with plain training, checkpointing and the compile backend."""
