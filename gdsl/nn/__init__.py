"""Modules, activations, losses, optimisers and graph layers."""

from gdsl.nn.aggregation import readout
from gdsl.nn.attention import GATConv, GATv2Conv, TransformerConv
from gdsl.nn.basic import (
    ELU,
    GELU,
    Dropout,
    Embedding,
    LeakyReLU,
    Linear,
    ReLU,
    Sequential,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from gdsl.nn.conditioned import GMMConv, RGCNConv
from gdsl.nn.functional import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    dropout,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    mse_loss,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from gdsl.nn.functor_layer import FunctorLayer
from gdsl.nn.gated import GatedGraphConv, GRUCell, ResGatedGraphConv
from gdsl.nn.hetero import HeteroConv
from gdsl.nn.hgt import HGTConv
from gdsl.nn.module import Buffer, Module, Parameter
from gdsl.nn.norm import BatchNorm, LayerNorm
from gdsl.nn.optim import SGD, Adam, AdamW, SparseAdam, clip_by_norm
from gdsl.nn.pna import PNAConv
from gdsl.nn.spatial import EdgeConv, GINConv, GINEConv, SAGEConv
from gdsl.nn.spectral import APPNP, ChebConv, GCN2Conv, GCNConv, GraphSum, SGConv

__all__ = [
    "APPNP",
    "ELU",
    "GELU",
    "SGD",
    "Adam",
    "AdamW",
    "BatchNorm",
    "Buffer",
    "ChebConv",
    "Dropout",
    "EdgeConv",
    "Embedding",
    "FunctorLayer",
    "GATConv",
    "GATv2Conv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "GMMConv",
    "GRUCell",
    "GatedGraphConv",
    "GraphSum",
    "HGTConv",
    "HeteroConv",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "Module",
    "PNAConv",
    "Parameter",
    "RGCNConv",
    "ReLU",
    "ResGatedGraphConv",
    "SAGEConv",
    "SGConv",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SparseAdam",
    "Tanh",
    "TransformerConv",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "clip_by_norm",
    "cross_entropy",
    "dropout",
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "mse_loss",
    "readout",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
