"""Objectives. Each computes targets for a stream of transitions, and defines the loss on them."""
