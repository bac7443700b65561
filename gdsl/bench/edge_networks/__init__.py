"""The suite `edges`: models with a network on every edge, in gdsl and in PyTorch."""
