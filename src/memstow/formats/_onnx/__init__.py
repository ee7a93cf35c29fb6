"""Reads ONNX models. Weights stay with the caller, and external ones are never opened."""
