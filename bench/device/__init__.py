"""The timed device checks: random models, held to transformers and timed beside PyTorch.

They need no network, and no other file of the benchmarks.
"""
