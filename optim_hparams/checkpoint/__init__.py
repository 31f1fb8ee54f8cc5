"""Checking, matching and converting saved state. Internal: nothing here is public API."""
