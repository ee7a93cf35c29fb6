"""The levers of `exact=False`: the sliced projection, and prefill in pieces."""
