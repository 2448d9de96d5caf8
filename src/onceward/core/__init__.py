"""The rules. Nothing here performs I/O."""
