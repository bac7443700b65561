"""Graph structure: storage, validation, transforms, batching and generators."""
