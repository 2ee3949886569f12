"""Rewriting ONNX graphs: once at export, and again for the engine that runs them."""
