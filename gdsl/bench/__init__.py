"""What `gdsl bench` measures. Nothing here is public."""
