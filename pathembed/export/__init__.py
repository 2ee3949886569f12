"""Turn a torch model or an ONNX file into a checked entry of a model repository."""
