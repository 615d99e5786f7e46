"""Renders a report template as one HTML file that runs no script and loads nothing."""

import base64
import io
import re
from pathlib import Path

import jinja2
import numpy as np
import soundfile
from matplotlib.figure import Figure

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.audio import RATE_HZ
from shoutwatch.outputs import check_output

# Okabe and Ito's palette, which colour-blind readers can distinguish.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def write_page(path: Path, title: str, template_name: str, **context: object) -> None:
    """Render `template_name`, a path within this distribution's tools package, to `path`.

    Only its owner can read the file, since it may contain voices.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shoutwatch_tools", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["png_url"] = _encode_png_url
    page = environment.get_template(template_name).render(title=title, **context)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file_atomically(path, page.encode(errors="replace"), 0o600)


def check_page_output(path: Path, title: str) -> None:
    """Raise UsageError if `path` exists and is not a page that `write_page` wrote with `title`."""
    check_output(path, re.escape(f"'unsafe-inline'\">\n<title>{title}</title>".encode()))


def encode_audio_url(samples: np.ndarray) -> str:
    """Return 16 kHz mono `samples` as an MP3 data URL, normalized so that quiet ones are heard."""
    mp3 = io.BytesIO()
    gain = 0.7 / max(float(np.abs(samples).max(initial=0)), 1e-3)
    soundfile.write(mp3, samples * gain, RATE_HZ, format="MP3")
    return _encode_data_url("audio/mpeg", mp3)


def _encode_png_url(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    return _encode_data_url("image/png", png)


def _encode_data_url(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
