"""The same work in PyTorch and transformers. The harness runs each in a process of its own."""
