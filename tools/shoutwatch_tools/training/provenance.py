"""Describes the data that a model was trained on, for its manifest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shoutwatch_tools.corpus.clip import Clip
from shoutwatch_tools.corpus.fingerprints import compute_fingerprints


def build_provenance(
    clips: Sequence[Clip], base: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return a manifest's `trained_on` for `clips`, added to that of a fine-tuned `base`.

    Bundles are shared, so it names no file and no speaker.
    """
    base = base or {}
    counts = Counter(clip.label for clip in clips) + Counter(base.get("clips", {}))
    sources = {(clip.source or "unnamed", clip.terms) for clip in clips}
    sources |= set(base.get("sources", {}).items())
    return {
        "clips": dict(sorted(counts.items())),
        "sources": dict(sorted(sources)),
        "open_terms_only": all(terms == "open" for _, terms in sources),
        "fingerprints": compute_fingerprints(clips, base.get("fingerprints")),
    }


def get_base_sources(trained_on: Mapping[str, Any]) -> list[str]:
    """Return the sources that a model's network was first trained on, before any warm start."""
    return list(trained_on.get("base_sources", trained_on["sources"]))
