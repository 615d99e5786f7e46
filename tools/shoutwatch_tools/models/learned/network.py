"""The network in torch, on whole streams. `front_end.py` describes the same for streaming."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shoutwatch_tools.models.learned import layout as sizes
from shoutwatch_tools.models.learned.layout import NetworkLayout


class NetworkOutputs(NamedTuple):
    features: Tensor  # [streams, frames, features]
    scores: Tensor  # [streams, frames, classes], log-likelihoods up to one constant
    kinds: Tensor  # [streams, frames, kinds], logits that only training uses
    log_energy: Tensor  # [streams, frames]
    dispersion: Tensor  # the features' mean negative log-likelihood, per dimension


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where `device` has instructions for it, and float32 elsewhere."""
    if device.type == "cpu":
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def enable_mixed_precision(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return a context in which `device` computes in bfloat16, if that is faster there."""
    is_faster = get_compute_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled and is_faster)


def compute_input_features(log_mel: Tensor, layout: NetworkLayout) -> Tensor:
    """Return each band's level over its noise floor, and against its frame. Gain changes neither.

    `log_mel` is `[streams, spectra, bands]`, and the result is `[streams, bands, spectra, 2]`.
    """
    chunks = log_mel.unflatten(1, (-1, sizes.CALL_SAMPLES // layout.spectrum_hop))
    means = chunks.mean(2)
    min_floors = means - sizes.MAX_NOISE_FLOOR_DEPTH
    floors = [torch.full_like(log_mel[:, 0], sizes.INITIAL_NOISE_FLOOR)]
    for min_floor, mean in zip(min_floors.unbind(1), means.unbind(1), strict=True):
        floors.append((floors[-1] + sizes.NOISE_FLOOR_RISE_PER_CALL).clamp_(min_floor, mean))
    level = (chunks - torch.stack(floors[1:], 1)[:, :, None]).flatten(1, 2)
    level.clamp_(*sizes.LEVEL_OVER_FLOOR_RANGE)
    shape = log_mel.log_softmax(2).clamp_(*sizes.SPECTRAL_SHAPE_RANGE) - sizes.SPECTRAL_SHAPE_CENTER
    return torch.stack([level.mT, shape.mT], 3)


def compute_frame_energy(log_mel: Tensor, layout: NetworkLayout) -> Tensor:
    """Return each frame's log energy, `[streams, frames]`, delayed as the graph delays it."""
    spectra_per_frame, lag = layout.hop_samples // layout.spectrum_hop, layout.lag_frames
    energy = log_mel.logsumexp(2).unflatten(1, (-1, spectra_per_frame)).mean(2)
    return functional.pad(energy, (lag, -lag), value=sizes.SILENCE_LOG_ENERGY)


class CausalConv(nn.Module):
    """Convolution over the past, batch normalization and ReLU, on `[streams, bands, time, in]`.

    With time as the inner axis, torch's CPU convolutions are up to four times as fast.
    """

    def __init__(self, input_channels: int, conv: sizes.ConvSpec, dilation: int = 1) -> None:
        super().__init__()
        self.history_frames = (conv.kernel[0] - 1) * dilation + 1 - conv.stride[0]
        self.shape = (conv.channels, *conv.kernel[::-1], input_channels)
        self.stride, self.dilation = conv.stride[::-1], (1, dilation)
        fan_in = input_channels * conv.kernel[0] * conv.kernel[1]
        # A matrix, since that is what Muon optimizes.
        self.matrix = nn.Parameter(torch.randn(conv.channels, fan_in) / (3 * fan_in) ** 0.5)
        self.norm = nn.BatchNorm2d(conv.channels)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.matrix.view(self.shape).permute(0, 3, 1, 2)
        if self.history_frames:
            x = torch.cat([torch.zeros_like(x[:, :, : self.history_frames]), x], 2)
        x = functional.conv2d(x.permute(0, 3, 1, 2), weights, None, self.stride, 0, self.dilation)
        return self.norm(x).relu_().permute(0, 2, 3, 1)

    def fold_batch_norm(self) -> tuple[Tensor, Tensor]:
        """Return weights `[out, frames, bands, in]` and bias, with the normalization in them."""
        weights = self.matrix.view(self.shape).transpose(1, 2)
        norm = self.norm.state_dict()
        scale = norm["weight"] / (norm["running_var"] + self.norm.eps).sqrt()
        return weights * scale.view(-1, 1, 1, 1), norm["bias"] - norm["running_mean"] * scale


class Network(nn.Module):
    """Its last layer is the GMMs, of unit variance, so training shapes the score that is used."""

    def __init__(
        self, layout: NetworkLayout, class_count: int, kind_count: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self._layout, self._dropout = layout, dropout
        convs, channels, bands = [], 2, layout.bands
        for conv in layout.convs:
            convs.append(CausalConv(channels, conv))
            channels, bands = conv.channels, (bands - conv.kernel[1]) // conv.stride[1] + 1
        convs.append(CausalConv(channels, sizes.ConvSpec(layout.width, (1, bands), (1, 1))))
        self.convs = nn.Sequential(*convs)
        context = sizes.ConvSpec(layout.width, (3, 1), (1, 1))
        self.context = nn.ModuleList(CausalConv(layout.width, context, d) for d in layout.dilations)
        self.bottleneck = nn.Linear(layout.width, layout.features)
        means = torch.randn(class_count, layout.components, layout.features)
        self.means = nn.Parameter(1.7 * means / layout.features**0.5)
        self.log_weights = nn.Parameter(torch.zeros(class_count, layout.components))
        self.log_priors = nn.Buffer(torch.zeros(class_count, 1))
        self.kinds = nn.Linear(layout.features, kind_count)

    def forward(self, log_mel: Tensor, band_mask: Tensor | None = None) -> NetworkOutputs:
        """Both are `[streams, spectra, bands]`; bands are hidden where `band_mask` is false."""
        x = compute_input_features(log_mel, self._layout)
        if band_mask is not None:
            x *= band_mask.mT[..., None]
        # Evaluation on a CPU is in float32, to compare with the graph.
        with enable_mixed_precision(x.device, self.training or x.is_cuda):
            x = self.convs(x)
            for layer in self.context:
                x = x + layer(self._apply_dropout(x))
        features = self.bottleneck(self._apply_dropout(x)[:, 0].float())
        products = torch.einsum("sfd,ckd->sfck", features, self.means)
        norms = features.square().sum(2)[..., None, None] + self.means.square().sum(2)
        scores = (self.compute_log_weights() + products - norms / 2).logsumexp(3)
        dispersion = -scores.logsumexp(2).mean() / self._layout.features
        log_energy = compute_frame_energy(log_mel, self._layout)
        return NetworkOutputs(features, scores, self.kinds(features), log_energy, dispersion)

    def compute_log_weights(self) -> Tensor:
        """Return the log weights, `[classes, components]`, which include each class's prior."""
        return self.log_weights.log_softmax(1) + self.log_priors

    def _apply_dropout(self, x: Tensor) -> Tensor:
        """One mask serves all streams, since drawing random numbers is slow on a CPU."""
        if not self.training or not self._dropout:
            return x
        is_kept = torch.rand(x.shape[2:], device=x.device) > self._dropout
        return x * (is_kept / (1 - self._dropout)).to(x.dtype)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the front end's weights, named as `front_end.py` reads them."""
        layers = {
            name: layer.fold_batch_norm()
            for name, layer in self.named_modules()
            if isinstance(layer, CausalConv)
        }
        layers["bottleneck"] = (self.bottleneck.weight.T, self.bottleneck.bias)
        return {
            f"{name}.{part}": tensor.detach().contiguous().numpy()
            for name, tensors in layers.items()
            for part, tensor in zip(("weights", "bias"), tensors, strict=True)
        }
