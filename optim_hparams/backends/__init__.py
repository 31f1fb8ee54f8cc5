"""Running a rule over many tensors. Internal: nothing here is public API.

`program` traces a rule, with its clipping, decay and rounding, into straight-line code for one element.
`torch_ops`, `cpu` and `triton` each turn that into a `Batch`, and `selection` picks among them.
"""
