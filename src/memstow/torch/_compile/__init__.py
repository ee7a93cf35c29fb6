"""The torch.compile backend. Unlike the rest of the package, these modules import torch.

Once for each graph:   backend -> tracing -> savings, aliasing -> translation -> a Program
Once for each shape:   planner -> probe, and planning/ -> a Plan
On each call:          runner -> the plan's routines, which call PyTorch's own kernels
"""
