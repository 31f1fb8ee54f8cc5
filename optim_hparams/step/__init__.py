"""One optimizer step. Internal: nothing here is public API. `stepper` has it from top to bottom."""
