"""From a graph that Dynamo has captured to fused programs, with PyTorch's ops between them."""
