"""Craftax and Craftax-Classic with their published goals. Create them with `leo.envs.make`."""
