"""Workloads, peers and timing, for `anyattn bench` and `anyattn doctor`."""
