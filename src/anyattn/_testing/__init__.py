"""What tests, benchmarks and the command line share."""
