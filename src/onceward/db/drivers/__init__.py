"""One adapter for each driver. Each imports its driver, so import one only when it is needed."""
