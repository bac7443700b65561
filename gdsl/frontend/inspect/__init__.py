"""`explain`, `profile`, `check_grad` and `tune`."""
