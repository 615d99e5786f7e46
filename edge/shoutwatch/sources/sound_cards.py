"""Selection of the ALSA device. Cards are matched by name, because their numbers change."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import alsaaudio

from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources.faults import MicrophoneFault

PCM_LIST_PATH = "/proc/asound/pcm"
DEVICE_DIRECTORY = Path("/dev/snd")


class SoundCard(NamedTuple):
    device: str  # the ALSA PCM
    name: str


def list_capture_cards() -> list[SoundCard]:
    """Return each card that can record, with its first capture device."""
    try:
        with open(PCM_LIST_PATH, errors="replace") as file:  # noqa: PTH123
            devices = parse_capture_devices(file.read())
        card_ids = dict(zip(alsaaudio.card_indexes(), alsaaudio.cards(), strict=True))
        return [
            SoundCard(f"hw:CARD={card_ids[card]},DEV={device}", alsaaudio.card_name(card)[0])
            for card, device in devices.items()
        ]
    except (OSError, KeyError, ValueError, alsaaudio.ALSAAudioError):  # no card, or just unplugged
        return []


def parse_capture_devices(pcm_list: str) -> dict[int, int]:
    """Map each card number to its first capture device number.

    `pcm_list` has lines like `01-00: USB Audio : USB Audio : capture 1`.
    """
    devices: dict[int, int] = {}
    for card, device in re.findall(r"^(\d+)-(\d+): .*: capture \d+$", pcm_list, re.MULTILINE):
        devices.setdefault(int(card), int(device))
    return devices


def find_card(query: str, cards: list[SoundCard]) -> SoundCard:
    """Return the only card whose ID or name matches `query`, or raise MicrophoneFault."""
    matches = [card for card in cards if f"CARD={query}," in card.device] or [
        card for card in cards if query.lower() in f"{card.device} {card.name}".lower()
    ]
    if len(matches) != 1:
        card_list = ", ".join(f"{card.name} ({card.device})" for card in matches or cards) or "none"
        raise MicrophoneFault("absent", f"{len(matches)} cards match {query!r}; found: {card_list}")
    return matches[0]


def choose_device(settings: MicrophoneSettings) -> str:
    """Return the name of the ALSA PCM to open for `settings`."""
    if settings.device:
        return settings.device
    cards = list_capture_cards()
    if settings.card:
        return find_card(settings.card, cards).device
    # On a Pi, ALSA's default is the headphone socket. On a desktop, a sound server has the cards.
    return cards[0].device if cards and not _has_sound_server() else "default"


def is_access_denied() -> bool:
    """Return whether capture devices exist and this user may open none of them."""
    device_nodes = list(DEVICE_DIRECTORY.glob("pcmC*c"))
    accessible = (os.access(node, os.R_OK | os.W_OK, effective_ids=True) for node in device_nodes)
    return bool(device_nodes) and not any(accessible)


def _has_sound_server() -> bool:
    """Return whether this user runs one. A system service sees its ALSA plugins but no server."""
    runtime_directory = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    sockets = runtime_directory / "pipewire-0", runtime_directory / "pulse/native"
    is_running = os.environ.get("PULSE_SERVER") or any(map(os.path.exists, sockets))
    return bool(is_running and {"pulse", "pipewire"} & set(alsaaudio.pcms(alsaaudio.PCM_CAPTURE)))
