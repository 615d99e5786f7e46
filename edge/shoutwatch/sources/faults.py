"""Capture faults, by the state names that `health.microphone` reports."""

from shoutwatch.errors import ShoutwatchError

ADVICE_BY_STATE = {
    "absent": "plug it in, and check microphone.device or microphone.card against `arecord -l`",
    "denied": "add this user to the audio group, then log in again",
    "busy": "stop the program that has it; if that is the sensor: sudo systemctl stop shoutwatch",
    "unsupported": "set microphone.device to a plughw: device, or correct microphone.channel",
    "stalled": "check the cable and the power supply",
    "intermittent": "check the cable or the network, the power supply, and this machine's load",
    "wrong_rate": "choose another audio codec or sample rate in the camera, or check its network",
    "flat": "unmute it in alsamixer, try another microphone.channel, or check the wiring",
    "muffled": "uncover it, and check its gain in alsamixer",
    "looping": "unplug it and plug it in again, and check the power supply",
    "hum": "check its plug, its cable and any phantom or plug-in power",
    "silent": "raise its gain in alsamixer, try another microphone.channel, or check the wiring",
    "noise": "check its wiring and its power, or lower its gain",
    "overloaded": "stop other work on this machine, or use a faster model",
}


class MicrophoneFault(ShoutwatchError):
    """A fault `state` and its `cause`. `advice` defaults to ADVICE_BY_STATE[state]."""

    def __init__(self, state: str, cause: str, advice: str | None = None) -> None:
        self.advice = advice or ADVICE_BY_STATE[state]
        super().__init__(f"microphone {state}: {cause}; {self.advice}")
        self.state = state
        self.cause = cause


class Overrun(Exception):
    """A discontinuity, after which reading may continue.

    `lost_s` is the duration of the lost audio: None if unknown, and 0 for a change of format.
    """

    def __init__(self, lost_s: float | None = None) -> None:
        self.lost_s = lost_s


class EndOfInput(Exception):
    """The input has ended and cannot be reopened. `fault` is set if an error ended it."""

    def __init__(self, fault: MicrophoneFault | None = None) -> None:
        self.fault = fault
