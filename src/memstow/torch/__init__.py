"""Everything that knows PyTorch. Importing this does not import torch."""
