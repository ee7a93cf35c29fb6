"""`memstow.fit`: holds an eager training step to a budget, with the same bits.

A step is cut at the boundaries between module calls. At each boundary, the job looks up how far
memory grew before the next one, and evicts activations or optimizer state until that much is free.
"""
