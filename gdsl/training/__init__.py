"""The training loop, and the node classifiers with their published settings."""
