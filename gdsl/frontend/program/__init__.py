"""Building a program (inputs, spaces, relations, checks), calling it, and its pullback."""
