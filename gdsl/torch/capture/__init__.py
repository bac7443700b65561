"""Turns a graph that Dynamo has captured into fused programs, with PyTorch's ops between them."""
