"""Checkpoint back ends for other projects' trainers.

Each public module here imports its own trainer, so this package imports none of them. They use only
shardfmt's public interface, which makes each an example for a trainer that is not covered.
"""
