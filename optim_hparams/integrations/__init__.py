"""Recipes in other trainers. Each module imports its trainer, and nothing else here does."""
