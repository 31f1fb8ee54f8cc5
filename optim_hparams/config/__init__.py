"""From YAML, flags and other tools' dialects to plain data that remembers where it was written.

Internal: nothing here is public API. `reading.read` is the way in.
"""
