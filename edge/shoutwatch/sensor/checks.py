"""The checks of `doctor`. Each result that is not ok says what to do."""

import os
import shlex
import shutil
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from shoutwatch.addresses import CameraAddress
from shoutwatch.audio import RATE_HZ, synthesis
from shoutwatch.config import MicrophoneSettings, Settings
from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.clock import Clock, format_rfc3339
from shoutwatch.reporting.outbox import get_outbox_path, read_outbox_status
from shoutwatch.reporting.payloads import Payload
from shoutwatch.reporting.probe import format_acl_advice, probe_broker
from shoutwatch.reporting.topics import make_topic
from shoutwatch.sensor.live import create_configured_detector, describe_missing_labels
from shoutwatch.sources.faults import MicrophoneFault
from shoutwatch.sources.foreground import ForegroundCapture
from shoutwatch.sources.pcm import AudioBlock
from shoutwatch.sources.signal_anomalies import CAUSE_BY_STATE, detect_anomaly
from shoutwatch.sources.signal_faults import FLAT_FAULT
from shoutwatch.sources.source import AudioSource

OK = "ok"
WARN = "warn"
FAIL = "FAIL"
# The level of a room in which nobody is shouting.
MIN_LEVEL_DBFS = -75
TARGET_LEVEL_DBFS = -55
MAX_LEVEL_DBFS = -20
RATE_TIMEOUT_S = 20
MAX_CLIPPED_FRACTION = 0.001
ANOMALY_BLOCK_COUNT = 40
MAX_CPU_LOAD = 0.5  # of one core


class CheckResult(NamedTuple):
    status: str
    subject: str
    text: str


class _AudioSummary:
    """What the checks need of `blocks`, without retaining their audio."""

    def __init__(self, blocks: Iterable[AudioBlock]) -> None:
        self.latest_blocks: deque[AudioBlock] = deque(maxlen=ANOMALY_BLOCK_COUNT)
        self.levels_dbfs: list[float] = []  # of the blocks that are not flat
        self.duration_s = self.clipped_s = 0.0
        for block in blocks:
            self.latest_blocks.append(block)
            self.duration_s += block.duration_s
            self.clipped_s += block.clipped_fraction * block.duration_s
            if not block.flat:
                self.levels_dbfs.append(block.level_dbfs)


def run_checks(settings: Settings, duration_s: float) -> Iterator[CheckResult]:
    """Yield the result of each check, after capturing `duration_s` of audio."""
    broker_results, health = _check_broker(settings)
    yield from _check_microphone(settings, duration_s, health)
    for subject, check in (
        ("model", _check_model),
        ("outbox", _check_outbox),
        ("speakers", _check_speakers),
    ):
        try:
            yield from check(settings)
        except ShoutwatchError as error:
            yield CheckResult(FAIL, subject, str(error))
    yield from broker_results
    yield _check_clock(Clock())


def _check_microphone(settings: Settings, duration_s: float, health: Payload) -> list[CheckResult]:
    try:
        with ForegroundCapture(settings) as capture:
            audio = _AudioSummary(capture.iter_blocks(duration_s))
            rate_results = _check_sample_rate(capture, settings)
    except MicrophoneFault as fault:
        if fault.state == "busy" and health.get("microphone") == "ok":
            text = f"the running sensor has it, and hears {health.get('level_dbfs')} dBFS"
            return [CheckResult(OK, "microphone", f"{text}; stop it to check level and clipping")]
        if fault.state == "busy" and health.get("microphone_error"):
            text = f"{health.get('microphone')!a}: {health['microphone_error']!a}"
            return [CheckResult(FAIL, "microphone", f"the running sensor has it, and says {text}")]
        card_list = "" if settings.source else _describe_cards()
        return [CheckResult(FAIL, "microphone", f"{fault}{card_list}")]
    except ShoutwatchError as error:
        return [CheckResult(FAIL, "microphone", str(error))]
    return [
        CheckResult(OK, "microphone", str(capture.source)),
        *rate_results,
        _check_signal_faults(audio) or _check_level(audio, settings.microphone),
        _check_clipping(audio),
        *([] if settings.source else _check_agc(capture.source, settings)),
    ]


def _check_sample_rate(capture: ForegroundCapture, settings: Settings) -> list[CheckResult]:
    """Keep reading a camera until its samples have been compared with the clock."""
    if not isinstance(settings.source, CameraAddress):
        return []
    from shoutwatch.sources.camera import CameraSource

    source = capture.source
    assert isinstance(source, CameraSource)
    deadline = time.monotonic() + RATE_TIMEOUT_S
    for _ in capture.iter_blocks():
        if (source.rate_monitor and source.rate_monitor.is_measured) or time.monotonic() > deadline:
            break
    monitor = source.rate_monitor
    if fault := source.fault:
        return [CheckResult(FAIL, "rate", str(fault))]
    if not monitor or not monitor.is_measured:
        text = f"audio did not arrive steadily in {RATE_TIMEOUT_S} s, so alerts may be late"
        return [CheckResult(WARN, "rate", f"{text}; check the camera's network")]
    if monitor.rate_hz != monitor.declared_hz:
        text = (
            f"the camera declares {monitor.declared_hz} Hz but sends {monitor.rate_hz} Hz. The "
            "sensor corrects this a few seconds after it starts; another codec may avoid it"
        )
        return [CheckResult(WARN, "rate", text)]
    return [CheckResult(OK, "rate", f"{monitor.rate_hz} Hz agrees with the clock")]


def _describe_cards() -> str:
    from shoutwatch.sources.sound_cards import list_capture_cards

    cards = ", ".join(f"{card.name} ({card.device})" for card in list_capture_cards())
    return f". Cards that can record: {cards or 'none'}"


def _check_agc(source: AudioSource, settings: Settings) -> Iterator[CheckResult]:
    """Report AGC that is still on: the control is locked, or a sound server owns the card."""
    from shoutwatch.sources.agc import list_enabled_agc_controls
    from shoutwatch.sources.alsa import AlsaSource
    from shoutwatch.sources.sound_cards import list_capture_cards

    assert isinstance(source, AlsaSource)
    mixers = [source.mixer_device]
    if not source.mixer_device.startswith("hw:"):
        mixers += [card.device.partition(",")[0] for card in list_capture_cards()]
    for mixer in mixers if settings.loudness else []:
        for control in list_enabled_agc_controls(mixer):
            command = shlex.join(["alsamixer", "-D", mixer, "-V", "all"])
            text = f"{control!r} is on, and distorts levels; switch it off in: {command}"
            yield CheckResult(WARN, "agc", text)


def _check_signal_faults(audio: _AudioSummary) -> CheckResult | None:
    """Return only a warning, because a few seconds of audio may be unrepresentative."""
    if audio.duration_s < 1 or not audio.levels_dbfs:
        return None
    if anomaly := detect_anomaly(list(audio.latest_blocks)):
        fault = MicrophoneFault(anomaly.state, CAUSE_BY_STATE[anomaly.state])
        return CheckResult(WARN, "level", str(fault))
    return None


def _check_level(audio: _AudioSummary, settings: MicrophoneSettings) -> CheckResult:
    if not audio.levels_dbfs:
        return CheckResult(
            FAIL, "level", f"{FLAT_FAULT}. If it only gates silence, talk while doctor listens"
        )
    level_dbfs = statistics.median(audio.levels_dbfs)
    if level_dbfs < MIN_LEVEL_DBFS:
        gain_db = min(round(settings.gain_db + TARGET_LEVEL_DBFS - level_dbfs), 60)
        advice = f"raise the gain in alsamixer or the camera, or set microphone.gain_db = {gain_db}"
        return CheckResult(WARN, "level", f"{level_dbfs:.0f} dBFS is very low; {advice}")
    if level_dbfs > MAX_LEVEL_DBFS:
        advice = "unless the room is noisy now, lower the gain"
        return CheckResult(
            WARN, "level", f"{level_dbfs:.0f} dBFS leaves no room for a shout; {advice}"
        )
    return CheckResult(OK, "level", f"{level_dbfs:.0f} dBFS")


def _check_clipping(audio: _AudioSummary) -> CheckResult:
    clipped_fraction = audio.clipped_s / audio.duration_s if audio.duration_s else 0
    if clipped_fraction > MAX_CLIPPED_FRACTION:
        advice = "lower the gain in alsamixer, or microphone.gain_db"
        return CheckResult(
            FAIL, "clipping", f"{clipped_fraction:.1%} of the samples are at full scale; {advice}"
        )
    return CheckResult(
        OK, "clipping", "none" if not clipped_fraction else f"{clipped_fraction:.2%} of the samples"
    )


def _check_model(settings: Settings) -> Iterator[CheckResult]:
    detector = create_configured_detector(settings)
    bundle = detector.bundle
    yield CheckResult(OK, "model", f"{bundle.version}, sensitivity {detector.sensitivity}")
    if labels_error := describe_missing_labels(settings, bundle):
        yield CheckResult(FAIL, "labels", labels_error.removeprefix("labels: "))
    if detector.loudness and detector.loudness.state == "no_headroom":
        text = (
            f"no sound has been more than {detector.loudness.room.headroom_db:.0f} dB over speech, "
            "so level is of no use and the sound alone decides. Screams are still found, but "
            "expect several times the false alerts, and alerts for shouts on TV. Switch off "
            "automatic gain in the microphone or camera, or lower its gain; then shout near it"
        )
        yield CheckResult(WARN, "loudness", text)
    audio, _ = synthesis.synthesize_demo_scene()
    call_samples = bundle.framing.call_samples
    start_cpu_s = time.process_time()
    for start in range(0, len(audio), call_samples):
        detector.feed(audio[start : start + call_samples])
    cpu_load = (time.process_time() - start_cpu_s) / (len(audio) / RATE_HZ)
    text = f"the detector needs {cpu_load:.2%} of one core"
    if cpu_load > MAX_CPU_LOAD:
        yield CheckResult(
            FAIL, "speed", f"{text}; remove any `runtime` setting, or use a faster board"
        )
    else:
        yield CheckResult(OK, "speed", text)


def _check_outbox(settings: Settings) -> Iterator[CheckResult]:
    path = get_outbox_path(settings)
    queued_count, metadata = read_outbox_status(settings)
    directory = next(parent for parent in path.parents if os.path.exists(parent))  # noqa: PTH110
    if not _has_free_space(directory):
        text = f"{directory} is full or not writable, so a restart would lose waiting alerts"
        yield CheckResult(FAIL, "outbox", f"{text}; free some space, or set `state`")
    elif queued_count and metadata.get("refused"):
        text = f"the broker refused an alert ({metadata['refused']}), and {queued_count} wait"
        yield CheckResult(FAIL, "outbox", f"{text}; {format_acl_advice(settings.id)}")
    elif queued_count:
        yield CheckResult(
            WARN, "outbox", f"{queued_count} alerts wait until `run` reaches the broker"
        )
    else:
        yield CheckResult(OK, "outbox", f"empty, in {settings.state}")
    disarmed_until_s = (metadata.get("disarmed") or [0])[0]
    if settings.control.arming and disarmed_until_s > time.time():
        topic = make_topic(settings.id, "set/disarm")
        text = f"disarmed until {format_rfc3339(disarmed_until_s)}; publish 0 to {topic}"
        yield CheckResult(WARN, "arming", text)


def _has_free_space(directory: Path) -> bool:
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        return False
    return shutil.disk_usage(directory).free > 100_000


def _check_speakers(settings: Settings) -> Iterator[CheckResult]:
    if os.path.exists(settings.speakers):  # noqa: PTH110
        from shoutwatch.speakers.matcher import SpeakerMatcher

        yield CheckResult(OK, "speakers", f"{len(SpeakerMatcher(settings.speakers))} enrolled")


def _check_broker(settings: Settings) -> tuple[list[CheckResult], Payload]:
    """Return the results, and the health of any running sensor, whose connection is unaffected."""
    if not settings.mqtt.broker:
        return [
            CheckResult(WARN, "broker", "none is set, so alerts are only printed; set mqtt.broker")
        ], {}
    failure, warnings, health = probe_broker(settings)
    if failure:
        return [CheckResult(FAIL, "broker", failure)], health
    success_result = CheckResult(
        OK, "broker", f"{settings.mqtt.broker} accepts messages from {settings.id}"
    )
    return [success_result, *(CheckResult(WARN, "broker", text) for text in warnings)], health


def _check_clock(clock: Clock) -> CheckResult:
    if clock.is_synced():
        return CheckResult(OK, "clock", f"{format_rfc3339(clock.get_time())}, synchronised")
    advice = "check the network and `timedatectl`; until then, alerts say time_synced: false"
    return CheckResult(
        WARN, "clock", f"{format_rfc3339(clock.get_time())} is not synchronised; {advice}"
    )
