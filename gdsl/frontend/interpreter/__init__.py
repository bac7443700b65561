"""Python's syntax on traced values, and the guards on what it reads from outside."""
