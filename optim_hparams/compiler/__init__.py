"""From a rule, its add-ons and its storage to a program of stages. Internal: nothing here is public API.

`trace` runs the rule on symbolic values, with one piece around it for each of `clipping`, `decay`, `cautious`,
`rounding`, `averaging` and `storage`. `stages` cuts the result where it reduces, `flatten` makes each piece
straight-line code, and the outcome is a `Program`. `decision` has the arithmetic of clipping and skipping.
"""
