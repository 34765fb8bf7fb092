"""Fitted models as ONNX graphs. Only this package imports `onnx`."""
