"""`serve`: finding, starting and stopping a Triton Inference Server, and its backend."""
