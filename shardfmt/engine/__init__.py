"""Runs plans: reads, hashes, copies and writes bytes, with threads, under a memory budget."""
