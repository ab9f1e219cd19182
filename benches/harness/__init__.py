"""The workloads, and how each is run, measured and compared. It does not import torch.

A "side" is one program's run of a workload: runner, or PyTorch in eager or compiled mode.
"""
