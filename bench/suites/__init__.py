"""Each module here is a suite, found by its name. It defines `SUITE`, a `bench.harness.Suite`."""
