"""Inference backends: optimized torch, CUDA graphs and ONNX Runtime."""
