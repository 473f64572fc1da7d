"""Writes a trained model as one file for ONNX Runtime."""

from cmt_dense.inference.export.writing import export

__all__ = ["export"]
