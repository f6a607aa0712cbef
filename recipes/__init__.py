"""One short script for each method. Copy one and edit it."""
