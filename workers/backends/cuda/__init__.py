"""The CUDA back ends: FlashInfer with CUDA graphs, or plain PyTorch."""
