"""Tasks, the loop that trains on them, sampling, the named models, and run folders."""
