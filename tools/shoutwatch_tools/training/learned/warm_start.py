"""Loads a finished model into a trainable network, which then needs far fewer steps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from shoutwatch_tools.models.learned.model import LearnedModel
from shoutwatch_tools.models.learned.network import CausalConv, Network

MATRIX_RMS = 0.1  # about where weight decay holds a matrix, so that learning rates carry over
PARENT_CLASSES = {"dog": "animal"}  # a new class starts as a copy of this, or of `other`
NEW_CLASS_LOG_PRIOR = -1.0  # against its parent


@torch.no_grad()
def load_weights(network: Network, base: LearnedModel, classes: Sequence[str]) -> None:
    """Give a new `network` the weights of `base`. Only its evaluation mode then matches `base`."""
    arrays = {name: torch.tensor(array) for name, array in base.front_end.arrays.items()}
    for name, layer in network.named_modules():
        if isinstance(layer, CausalConv):
            layer.matrix.copy_(arrays[f"{name}.weights"].transpose(1, 2).flatten(1))
            layer.norm.bias.copy_(arrays[f"{name}.bias"])
    network.bottleneck.weight.copy_(arrays["bottleneck.weights"].T)
    network.bottleneck.bias.copy_(arrays["bottleneck.bias"])
    for index, name in enumerate(classes):
        gmm, log_prior = base.mixtures.get(name), 0.0
        if gmm is None:
            gmm = base.mixtures.get(PARENT_CLASSES.get(name, ""), base.mixtures["other"])
            log_prior = NEW_CLASS_LOG_PRIOR
        network.means[index] = torch.tensor(gmm.means)
        network.log_weights[index] = torch.tensor(np.log(gmm.weights) + log_prior)
    network.log_priors.copy_(network.log_weights.logsumexp(1, keepdim=True))


@torch.no_grad()
def restore_batch_norm(network: Network, log_mel: Tensor) -> None:
    """Undo the folding of each normalization, with the statistics of `log_mel`.

    `network` comes from `load_weights`, and is in evaluation mode. Its outputs stay the same.
    """
    statistics: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        statistics[norm] = torch.std_mean(inputs[0].float(), (0, 2, 3))

    layers = [layer for layer in network.modules() if isinstance(layer, CausalConv)]
    hooks = [layer.norm.register_forward_pre_hook(record_statistics) for layer in layers]
    network(log_mel)
    for layer, hook in zip(layers, hooks, strict=True):
        hook.remove()
        deviation, mean = statistics[layer.norm]
        scale = MATRIX_RMS / layer.matrix.square().mean(1).sqrt().clamp(1e-8)
        layer.matrix.mul_(scale[:, None])
        state = layer.norm.state_dict()
        state["running_mean"].copy_(mean * scale)
        state["running_var"].copy_((deviation * scale).square())
        state["weight"].copy_((state["running_var"] + layer.norm.eps).sqrt() / scale)
        state["bias"].add_(mean)
