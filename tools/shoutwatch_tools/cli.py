"""The `shoutwatch-tools` command."""

import os
from collections.abc import Sequence

from shoutwatch.dispatch import dispatch_command

COMMANDS = {
    "manifest": "list the clips of public data sets as a manifest",
    "train": "train a detector on labelled recordings",
    "adapt": "teach a detector one site's sounds",
    "export": "write a bundle's graphs again, and check them",
    "evaluate": "measure bundles on labelled recordings",
    "enroll": "learn a person's voice",
    "verify": "match recordings against enrolled voices",
    "speakers": "list or remove enrolled voices, or train their background model",
    "analyze": "measure pitch, energy, formants and spectral slope",
    "reproduce": "rerun the experiments of the two papers",
    "bench": "time the sensor beside YAMNet",
    "image": "make an SD card image that installs a sensor",
    "fleet": "write a fleet's configs and credentials, or retire a sensor",
    "dashboard": "serve a page of rooms, alerts, history and clips to label",
    "collect": "fetch new clips from sensors over SSH, or from a state directory",
    "rollout": "install a bundle on sensors over SSH, or roll it back",
}


def main(argv: Sequence[str] | None = None) -> int:
    # BLAS threads quadruple the CPU time of these small products; torch has threads of its own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    return dispatch_command("shoutwatch-tools", COMMANDS, argv)
