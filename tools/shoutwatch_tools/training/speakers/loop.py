"""Trains the speaker network as a classifier. This is the only speaker module that needs torch."""

import torch
from torch import nn
from torch.nn import functional
from tqdm import trange

from shoutwatch_tools.models.speaker import BAND_COUNT, CONTEXT_FRAMES, DenseLayer
from shoutwatch_tools.training.speakers.batches import SpeakerBatchSampler

LAYER_WIDTHS = (256, 256, 512)
HEAD_WIDTH = 128
BATCH_SIZE = 128
FRAMES_PER_EXAMPLE = 16
# Additive-margin softmax: Wang and others 2018.
MARGIN = 0.15
SCALE = 20.0
_INPUT_OFFSET = 7.0  # cancels the mean of the network's input, which bfloat16 would round coarsely


def train_layers(sampler: SpeakerBatchSampler, steps: int, seed: int) -> list[DenseLayer]:
    """Train for `steps` batches from `sampler`. Returns the hidden layers, for `apply_layers`."""
    torch.manual_seed(seed)
    layer_shapes = zip((CONTEXT_FRAMES * BAND_COUNT, *LAYER_WIDTHS), LAYER_WIDTHS, strict=False)
    layers = [
        (nn.Linear(input_size, output_size, bias=False), nn.BatchNorm1d(output_size))
        for input_size, output_size in layer_shapes
    ]
    body = nn.Sequential(*(module for layer in layers for module in (*layer, nn.ReLU(True))))
    head = nn.Sequential(
        nn.BatchNorm1d(LAYER_WIDTHS[-1]),
        nn.Dropout(0.1),
        nn.Linear(LAYER_WIDTHS[-1], HEAD_WIDTH),
        nn.BatchNorm1d(HEAD_WIDTH),
    )
    speaker_weights = nn.Parameter(
        0.05 * torch.randn(int(sampler.speaker_indices.max()) + 1, HEAD_WIDTH)
    )
    parameters = [*body.parameters(), *head.parameters(), speaker_weights]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps + 20, pct_start=0.1)
    # Where the processor lacks bfloat16, torch emulates it many times slower than float32.
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    for _ in trange(steps, desc="training", unit="step", disable=None):
        example_indices = sampler.sample_indices(BATCH_SIZE)
        frames = torch.from_numpy(
            sampler.sample_inputs(example_indices, FRAMES_PER_EXAMPLE) + _INPUT_OFFSET
        )
        speaker_indices = torch.from_numpy(sampler.speaker_indices[example_indices])
        with torch.autocast("cpu", torch.bfloat16, has_bfloat16):
            embeddings = head(body(frames).view(BATCH_SIZE, FRAMES_PER_EXAMPLE, -1).mean(1).float())
            cosines = functional.normalize(embeddings) @ functional.normalize(speaker_weights).T
        cosines = cosines.float().scatter_add(
            1, speaker_indices[:, None], torch.full((BATCH_SIZE, 1), -MARGIN)
        )
        optimizer.zero_grad()
        functional.cross_entropy(SCALE * cosines, speaker_indices).backward()
        optimizer.step()
        schedule.step()
    return _fold_batch_norm(layers)


def _fold_batch_norm(layers: list[tuple[nn.Linear, nn.BatchNorm1d]]) -> list[DenseLayer]:
    fused = [nn.utils.fuse_linear_bn_eval(linear.eval(), norm.eval()) for linear, norm in layers]
    first, *others = [
        DenseLayer(layer.weight.detach().numpy().T.copy(), layer.bias.detach().numpy())
        for layer in fused
    ]
    offset_bias = first.bias + _INPUT_OFFSET * first.weights.sum(axis=0)
    return [DenseLayer(first.weights, offset_bias), *others]
