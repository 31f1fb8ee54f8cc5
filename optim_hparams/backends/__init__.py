"""Running a program over many tensors. Internal: nothing here is public API.

`cpu`, `triton` and `torch_ops` each prepare a pass for a `Batch`, and `choice` picks among them. `runner` takes a batch
through all of a program's stages. Their numbers per tensor are in a `Ledger`.
"""
