"""The torch.compile backend. Unlike most of the package, these modules import torch.

Once for each graph:   capture/ traces it, passes/ rewrite it, and it becomes a Program (ir/).
Once for each shape:   schedule/ measures its kernels and orders them; lowering/ makes executables.
On each call:          executor/ runs those, which call PyTorch's own kernels.
"""
