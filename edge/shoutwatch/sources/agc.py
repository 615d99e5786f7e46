"""Control of a sound card's automatic gain control (AGC), which distorts sound levels."""

import contextlib
import re
from collections.abc import Callable, Iterator

import alsaaudio

# USB's "Auto Gain Control", and codecs' "Left AGC" or "ALC Function", but not "ALC Noise Gate".
_AGC_NAME_PATTERN = re.compile(
    r"((mic|adc|input|capture|left|right)\w? )*(agc|alc|auto(matic)? gain( control)?)"
    r"( (mic|adc|capture|left|right|function|enable))*",
    re.IGNORECASE,
)


def list_enabled_agc_controls(mixer_device: str) -> list[str]:
    """Return the enabled AGC controls of `mixer_device`, by the names that amixer accepts."""
    return [
        name
        for name, control in _iter_agc_controls(mixer_device)
        if any(_iter_disable_actions(control))
    ]


def disable_agc(mixer_device: str) -> list[str]:
    """Disable the AGC controls of `mixer_device`. Returns the names of those that changed."""
    attempted_names = []
    for name, control in _iter_agc_controls(mixer_device):
        for disable_control in _iter_disable_actions(control):
            attempted_names.append(name)
            with contextlib.suppress(alsaaudio.ALSAAudioError):
                disable_control()
    if not attempted_names:
        return []
    return sorted(set(attempted_names) - set(list_enabled_agc_controls(mixer_device)))


def _iter_agc_controls(mixer_device: str) -> Iterator[tuple[str, "alsaaudio.Mixer"]]:
    with contextlib.suppress(alsaaudio.ALSAAudioError):  # many devices have no mixer
        names = alsaaudio.mixers(device=mixer_device)
        for list_index, name in enumerate(names):
            if _AGC_NAME_PATTERN.fullmatch(name):
                index = names[:list_index].count(name)
                mixer = alsaaudio.Mixer(name, index, device=mixer_device)
                with contextlib.closing(mixer) as control:
                    yield f"{name},{index}" if index else name, control


def _iter_disable_actions(control: "alsaaudio.Mixer") -> Iterator[Callable[[], None]]:
    """Yield a function that disables each enabled playback switch, capture switch or enum."""
    with contextlib.suppress(alsaaudio.ALSAAudioError):
        if not all(control.getmute()):
            yield lambda: control.setmute(1)
    with contextlib.suppress(alsaaudio.ALSAAudioError):
        if any(control.getrec()):
            yield lambda: control.setrec(0)
    current_choice, choices = control.getenum() or (None, [])
    off_choices = [choice for choice in choices if choice.lower() in ("off", "disabled", "disable")]
    if off_choices and current_choice not in off_choices:
        yield lambda: control.setenum(choices.index(off_choices[0]))
