"""Speaker identification: enrolled voices, and matching of events against them."""

# Audio included on each side of an event, from which the background noise is estimated.
EVENT_CONTEXT_S = 0.5
