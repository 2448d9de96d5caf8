"""The guarantee beyond one request: consumers, the outbox, and steps that call someone else."""
