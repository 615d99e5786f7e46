"""The `shoutwatch` command."""

import os
from collections.abc import Sequence

from shoutwatch.dispatch import dispatch_command

COMMANDS = {
    "demo": "run the whole pipeline on a synthetic scene",
    "run": "listen to a microphone and publish alerts",
    "scan": "find shouts, screams and other sounds in audio files",
    "learn": "mark alerts in an audio file as false, for `scan --site`",
    "site": "list or forget what this sensor has learned from marked alerts",
    "alerts": "follow the alerts of many sensors",
    "acknowledge": "tell every consumer that someone is answering an alert",
    "feedback": "mark a remote sensor's alert as false or real",
    "doctor": "check the microphone, model, broker and clock",
    "meter": "watch the level and the scores live",
    "record": "record the site's own sound, for adapting the model",
    "model": "show, install or roll back this sensor's model",
    "clips": "list this sensor's clips, or send them to `collect`",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    # The sensor's matrices are tiny: BLAS threads would only use CPU time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    return dispatch_command("shoutwatch", COMMANDS, argv)
