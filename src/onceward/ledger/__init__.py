"""The transfer service: a double-entry ledger behind HTTP, built on the library's public names alone."""
