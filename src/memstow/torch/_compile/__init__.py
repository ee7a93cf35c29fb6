"""The torch.compile backend. Unlike most of the package, these modules import torch.

Once for each graph:   capture/ traces it, passes/ rewrite it, and translation/ makes it a Program.
Once for each shape:   planners/ have schedule/ measure its kernels and order them, slicing/ and
                       fusion/ go further if rounding may change, and lowering/ makes executables.
On each call:          executor/ runs those, which call PyTorch's own kernels.
"""
