"""`memstow.fit`: holds an eager training step to a budget, with the same bits.

`fitter` hears the program and finds each event's `job`. A job sets the limit, and wires together
the levers, which are the packages here. The levers do not know one another.
"""
