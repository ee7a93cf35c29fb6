"""Runs chains of ops on one slice of their tensors at a time, so that those never exist whole.

rules, windows   say along which dimensions each op can be sliced: its *ways*
views            follow a dimension through transposes and reshapes
wiring, axes     give neighbouring ops ways that agree
chains           group ops into chains, given which tensors are too large
spans            work out the part of each op that one slice computes
bodies, loop     turn a chain into small programs, and run them
check            verifies a loop, with none of the code above
estimates        predict what a chain costs
search, slicer   choose among all these by their measured cost
"""
