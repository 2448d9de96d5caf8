"""SQL and migrations for each dialect, and one thin adapter for each driver."""
