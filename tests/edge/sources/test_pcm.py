import numpy as np
import pytest

from rigs.microphone import encode_pcm
from shoutwatch.audio import RATE_HZ
from shoutwatch.config import MicrophoneSettings
from shoutwatch.sources.faults import MicrophoneFault
from shoutwatch.sources.pcm import SAMPLE_FORMATS, PcmConverter, PcmFormat
from shoutwatch.sources.sound_cards import SoundCard, find_card, parse_capture_devices

TONE = 0.5 * np.sin(2 * np.pi * 500 * np.arange(3840) / RATE_HZ)[:, None]


def convert_frames(frames, sample_format="S32_LE", **settings):
    pcm_format = PcmFormat(RATE_HZ, frames.shape[1], sample_format)
    return PcmConverter(pcm_format, MicrophoneSettings(**settings)).convert(
        encode_pcm(frames, sample_format)
    )


@pytest.mark.parametrize("sample_format", SAMPLE_FORMATS)
def test_formats_decode_identically(sample_format):
    block = convert_frames(TONE * [1, 1], sample_format)
    np.testing.assert_allclose(block.samples, TONE[:, 0], atol=2e-5)
    assert block.level_dbfs == pytest.approx(20 * np.log10(0.5 / np.sqrt(2)), abs=0.01)


def test_applies_gain_and_removes_dc_offset():
    block = convert_frames(TONE * [0, 10 ** (-30 / 20)] + [0, 0.1], channel=2, gain_db=30)
    np.testing.assert_allclose(block.samples, TONE[:, 0], atol=1e-4)
    assert not block.clipped_fraction


def test_flat_uses_selected_channel():
    frames = TONE * [1, 0] + [0, 0.25]
    assert [convert_frames(frames, channel=n).flat for n in (None, 1, 2)] == [False, False, True]


def test_detects_clipping_before_and_after_gain():
    assert (
        convert_frames(TONE * 4, gain_db=-20).clipped_fraction
        > 0.5
        < convert_frames(TONE, gain_db=12).clipped_fraction
    )


def test_finds_card_by_name_or_id():
    usb_card = SoundCard("hw:CARD=Device,DEV=0", "USB PnP Sound Device")
    camera_card = SoundCard("hw:CARD=Device_1,DEV=0", "USB Camera")
    assert (
        find_card("pnp", [usb_card, camera_card])
        == find_card("Device", [usb_card, camera_card])
        == usb_card
    )
    with pytest.raises(MicrophoneFault, match=r"2 cards match 'usb'.*Camera"):
        find_card("usb", [usb_card, camera_card])


def test_skips_playback_only_cards():
    pcm_list = (
        "00-00: bcm2835 Headphones : bcm2835 Headphones : playback 8\n"
        "02-01: USB Audio : USB Audio : playback 1 : capture 1\n"
        "02-02: USB Audio : USB Audio #2 : capture 1\n"
    )
    assert parse_capture_devices(pcm_list) == {2: 1}
