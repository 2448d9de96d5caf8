"""Every feature beside a control, or at ten times its size: `python -m bench.wide`."""
