"""The one place that knows what earlier releases stored, and how to bring it up to date."""
