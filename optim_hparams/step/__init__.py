"""One optimizer step: gather, measure, apply. Internal: nothing here is public API. Start reading at `stepper`."""
