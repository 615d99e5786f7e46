"""The composite operations in integers.

Sixteen bits span 90 dB of amplitude but only 45 dB of power, so the spectrum is computed in int32.
Each frame is scaled to fill that range, and its gain is restored after the logarithm.
LiteRT's int32 arithmetic is also vectorised, which its int16 kernels are not.
"""

import numpy as np

from shoutwatch_tools.graph import ops
from shoutwatch_tools.graph.builder import FULL_SCALE, Tensor, apply_op, set_int16_range
from shoutwatch_tools.graph.expand import RewriteRules
from shoutwatch_tools.graph.spectrum import BAND_GROUPS

TWIDDLE_STEPS = 4096
# Of a scaled frame. This x sqrt(2) x 4 x TWIDDLE_STEPS just fits in int32.
MAX_SCALED_PEAK = 90_000
# The peaks of a frame's segments bound its mean magnitude more cheaply than a sum would.
PEAK_SEGMENT_COUNT = 16
# Of a mel weight. Power is split into two digits of this base, so that no product overflows.
WEIGHT_STEPS = 256
# LiteRT spends 100 instructions on each row that it broadcasts a value over.
MIN_BROADCAST_COLUMNS = 32
TABLE_SIZE = 2049
MAX_LOG_DISTANCE = 12.0  # exp(-12) is less than one step of an int16 with a range of 1
MAX_TERMS = 64.0  # the range of a sum of exponentials, in units of its largest term

ComplexTensor = tuple[Tensor, Tensor]


def _to_counts(x: Tensor) -> Tensor:
    """Return the stored integers of an int16 tensor with a scale, widened to int32."""
    counts = apply_op("to_counts", x, scale=x.scale)
    counts.dtype = "int32"
    return counts


def _from_counts(counts: Tensor, limit: float) -> Tensor:
    narrowed = set_int16_range(apply_op("from_counts", counts, scale=limit / FULL_SCALE), limit)
    narrowed.dtype = "int16"
    return narrowed


def _apply_int_div(a: Tensor, b: Tensor | int) -> Tensor:
    return apply_op("int_div", a, b)


def _apply_rounded_div(a: Tensor, b: int) -> Tensor:
    """Divide and round to nearest. DIV truncates, so an offset first makes `a` positive."""
    offset = 2**30 // b
    return _apply_int_div(a + (offset * b + b // 2), b) - offset


def _apply_lookup(table: np.ndarray, indices: Tensor) -> Tensor:
    return apply_op("lookup", np.round(table), indices)


def _add_and_subtract_quarters(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = len(x) // 4
    a, b, c, d = (x[index * rows : (index + 1) * rows] for index in range(4))
    return a + c, b + d, a - c, b - d


def _apply_radix_4_stage(re: Tensor, im: Tensor, divisor: int) -> ComplexTensor:
    """Decimate in frequency, `[n, columns]` to `[n / 4, 4 * columns]`, and divide by `divisor`."""
    rows = len(re) // 4
    columns = re.shape[1]
    re0, re1, re2, re3 = _add_and_subtract_quarters(re)
    im0, im1, im2, im3 = _add_and_subtract_quarters(im)
    re = ops.concatenate([re0 + re1, re2 + im3, re0 - re1, re2 - im3], 1).reshape(-1, columns)
    im = ops.concatenate([im0 + im1, im2 - re3, im0 - im1, im2 + re3], 1).reshape(-1, columns)
    angles = np.outer(np.arange(rows), np.arange(4)).reshape(-1, 1) * (2 * np.pi / len(re))
    angles = angles.repeat(columns if columns < MIN_BROADCAST_COLUMNS else 1, 1)
    cos = np.round(np.cos(angles) * TWIDDLE_STEPS)
    sin = np.round(np.sin(angles) * TWIDDLE_STEPS)
    rotated = re * cos + im * sin, im * cos - re * sin
    re, im = (_apply_int_div(x, divisor * TWIDDLE_STEPS) for x in rotated)
    return re.reshape(rows, -1), im.reshape(rows, -1)


def _compute_frame_divisors(frames: Tensor) -> Tensor:
    """Return `[frames, 1]` divisors that bring the peak of each frame below MAX_SCALED_PEAK.

    They also bring its mean magnitude below half of that. Then neither the power of one bin nor the
    total of all bins between the first and the last exceeds (MAX_SCALED_PEAK / 2)².
    """
    parts = ops.maximum(frames, -frames).reshape(len(frames), PEAK_SEGMENT_COUNT, -1)
    peaks = _apply_int_div(ops.amax(parts, 2), MAX_SCALED_PEAK) + 1
    twice_mean = _apply_int_div(ops.sum(peaks, 1, keepdims=True), PEAK_SEGMENT_COUNT // 2) + 1
    return ops.maximum(ops.amax(peaks, 1, keepdims=True), twice_mean)


def _compute_power_spectrum(frames: Tensor) -> Tensor:
    """Return |DFT / n|² as `[n / 2 + 1, frames]`, for int32 `frames` `[frames, n]`.

    The frames must have been divided by `_compute_frame_divisors`. One complex FFT transforms two
    frames, as its real and its imaginary part.
    """
    frame_count, n = frames.shape
    half = (frame_count + 1) // 2
    frames = ops.pad(frames, [(0, frame_count % 2), (0, 0)])
    re = frames[:half].transpose()
    im = frames[half:].transpose()
    divisor = 2 * n
    while len(re) >= 4:
        # No product follows the last stage, so it need not be scaled down.
        stage_divisor = 4 if len(re) >= 16 else 1
        re, im = _apply_radix_4_stage(re, im, stage_divisor)
        divisor //= stage_divisor
    if len(re) == 2:
        re, im = (ops.concatenate([x[:1] + x[1:], x[:1] - x[1:]]) for x in (re, im))
    bins = np.arange(n // 2 + 1)
    re, im = (x.reshape(n, half) for x in (re, im))
    re_mirror, im_mirror = (ops.take(x, -bins, 0) for x in (re, im))
    re, im = (x[: len(bins)] for x in (re, im))
    powers = [
        ops.square(_apply_rounded_div(a, divisor)) + ops.square(_apply_rounded_div(b, divisor))
        for a, b in ((re + re_mirror, im - im_mirror), (im + im_mirror, re - re_mirror))
    ]
    return ops.concatenate(powers, 1)[:, :frame_count]


def _compute_weighted_sums(power: Tensor, weights: np.ndarray) -> Tensor:
    """Return `[bands, frames]` from int32 `power` `[bins, frames]` and `weights` `[bins, bands]`.

    The weights must be from 0 to 1.
    """
    high = _apply_int_div(power, WEIGHT_STEPS)
    digits = ops.concatenate([high, power - high * WEIGHT_STEPS], 1)
    groups = []
    for steps in np.array_split(np.round(weights.T * WEIGHT_STEPS), BAND_GROUPS):
        max_bin_count = (steps > 0).sum(axis=1).max()
        bin_indices = np.argsort(steps == 0, axis=1, kind="stable")[:, :max_bin_count]
        bin_weights = np.take_along_axis(steps, bin_indices, 1)[..., None]
        groups.append(ops.sum(ops.take(digits, bin_indices, 0) * bin_weights, 1))
    sums = ops.concatenate(groups)
    frame_count = power.shape[1]
    low_sums = _apply_int_div(sums[:, frame_count:] + WEIGHT_STEPS // 2, WEIGHT_STEPS)
    return sums[:, :frame_count] + low_sums


def _compute_integer_log(counts: Tensor, step: float) -> Tensor:
    """Return log(max(counts, 1)) / step for any int32, from three factors that each fit a table."""
    table = np.log(np.arange(TABLE_SIZE).clip(1)) / step
    first_factor = _apply_int_div(counts, 2**20) + 1
    quotient = _apply_int_div(counts, first_factor)
    second_factor = _apply_int_div(quotient, 2**11) + 1
    return (
        _apply_lookup(table, first_factor)
        + _apply_lookup(table, second_factor)
        + _apply_lookup(table, _apply_int_div(quotient, second_factor))
    )


def _compute_logaddexp(logs: Tensor, log_constant: int, step: float) -> Tensor:
    """Return log(exp(logs) + exp(log_constant)), with all three in units of `step`."""
    spacing = int(MAX_LOG_DISTANCE / step / TABLE_SIZE) + 1
    table = np.log1p(np.exp(-(np.arange(TABLE_SIZE) + 0.5) * spacing * step)) / step
    larger = ops.maximum(logs, log_constant)
    distance = _apply_int_div(larger * 2 - logs - log_constant, spacing)
    return larger + _apply_lookup(table, ops.minimum(distance, TABLE_SIZE - 1))


def _expand_log_mel(frames: Tensor, window: np.ndarray, filters: np.ndarray, eps: float) -> Tensor:
    n = 2 * (len(filters) - 1)
    windowed = _to_counts(set_int16_range(frames, 1)) * np.round(window / window.max() * FULL_SCALE)
    windowed = ops.pad(windowed, [(0, 0), (0, n - len(window))])
    divisor = _compute_frame_divisors(windowed)
    peaks = np.maximum(filters.max(axis=0), np.finfo(np.float32).tiny)
    power = _compute_power_spectrum(_apply_int_div(windowed, divisor))
    bands = _compute_weighted_sums(power, filters / peaks)
    limit = 1 + max(-np.log(eps), np.log(peaks.max() * n * (window**2).sum() + eps))
    step = limit / FULL_SCALE
    units = np.log(peaks) + 2 * np.log(n * window.max() / FULL_SCALE**2)
    gains = _compute_integer_log(divisor, step) * 2 + np.round(units / step)
    logs = _compute_integer_log(bands.transpose(), step) + gains
    return _from_counts(_compute_logaddexp(logs, round(np.log(eps) / step), step), limit)


def _expand_logsumexp(x: Tensor, axis: int) -> Tensor:
    peak = ops.amax(x, axis, keepdims=True)
    # The table of EXP interpolates badly near saturation, so its range extends above 1.
    terms = set_int16_range(ops.exp(set_int16_range(x - peak, MAX_LOG_DISTANCE)), 1.125)
    total = set_int16_range(ops.sum(terms, axis, keepdims=True), min(x.shape[axis], MAX_TERMS))
    return peak + set_int16_range(ops.log(total), np.log(MAX_TERMS))


def _quantize_to_int16(x: Tensor) -> Tensor:
    quantized = apply_op("quantise", x)
    quantized.dtype = "int16"
    return quantized


INTEGER_RULES: RewriteRules = {
    "integer_from": _quantize_to_int16,
    "log_mel": _expand_log_mel,
    "logsumexp": _expand_logsumexp,
}
