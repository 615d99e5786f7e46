import pytest

from shoutwatch.addresses import redact_urls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rtsp://admin:hunter2@cam:554/live", "rtsp://cam:554/..."),
        ("bad: RTSP://admin:p@ss/ w#rd@cam, twice", "bad: RTSP://cam, twice"),
        ("rtsp:/admin:hunter2@cam/live", "rtsp://cam/..."),
        ("http://cam/flv?user=admin&password=hunter2", "http://cam/..."),
        ("http://cam/flv?user=admin&password=hun@ter2", "http://..."),
        ("recordings/ana@home.wav", "recordings/ana@home.wav"),
    ],
)
def test_redacts_login_path_and_query(text, expected):
    assert redact_urls(text) == expected
