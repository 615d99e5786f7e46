"""Keeps the features of recent alerts and their marks, and fits the site model to them."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shoutwatch.detection.bundle import DEFAULT_SENSITIVITY, Bundle
from shoutwatch.detection.events import BlockFeatures, Ended, Started, Suppressed
from shoutwatch.detection.site_model import SiteModel, fit_site_model
from shoutwatch.detection.site_reference import SiteReference, load_site_reference
from shoutwatch.errors import ShoutwatchError
from shoutwatch.site.directory import EpisodeDirectory
from shoutwatch.site.episodes import VERDICTS, StoredEpisode, get_episode_key

log = logging.getLogger(__name__)

RETENTION_S = 7 * 86_400  # of an episode without a mark, and of a damaged file
MAX_UNMARKED_EPISODES = 500
MAX_MARKED_EPISODES = 300
_STATE_DESCRIPTIONS = {
    "none": "No alert has been marked.",
    "active": "The site model is active.",
    "limited": "The site model has reached its limit: some sounds that were marked false still "
    "alert, because they score as high as a clear scream, or because suppressing them would "
    "lose too many real shouts and screams.",
    "inactive": "The site model is inactive: its marks were made with another model or release.",
    "damaged": "Part of the site model is damaged and is ignored. `shoutwatch site forget` "
    "deletes all of it.",
}


class MarkRejected(ShoutwatchError):
    """A mark changed nothing. The message gives the reason."""


def get_site_directory(state_directory: Path, sensor_id: str) -> Path:
    """Return the directory of a sensor's site model."""
    return state_directory / f"site-{sensor_id}"


def describe_state(state: str) -> str:
    """Return an explanation of a value of `SiteStore.state`, for users."""
    return _STATE_DESCRIPTIONS[state]


def check_learnable(bundle: Bundle) -> None:
    """Raise MarkRejected if `bundle` cannot have a site model."""
    if not bundle.network_id:
        raise MarkRejected(
            f"the model {bundle.name} cannot learn from marks; use `default` or `open`, "
            "or update a bundle that was made from them with `shoutwatch-tools export`"
        )


class SiteStore:
    """The site model in `directory`, for the network of `bundle`. Use it from one thread.

    Opening it writes nothing. Marks that were made with another network are kept, but not applied.
    """

    def __init__(
        self,
        directory: Path,
        bundle: Bundle,
        clock: Callable[[], float] = time.time,
        sensitivity: int = DEFAULT_SENSITIVITY,
    ) -> None:
        self.sensitivity = sensitivity  # the one that `state` is for; it may be changed
        self._directory = EpisodeDirectory(directory)
        self._bundle = bundle
        self._clock = clock
        self._reference: SiteReference | None = None
        self._model: SiteModel | None = None
        self._fitted_episodes: list[StoredEpisode] = []
        self._has_write_failed = False
        self._has_fit_failed = False

    @property
    def marks(self) -> dict[str, str]:
        """The verdict of each marked episode, "false" or "real", oldest first."""
        return {stored.episode: stored.verdict for stored in self._list_episodes(is_marked=True)}

    @property
    def model(self) -> SiteModel | None:
        """The model for `Detector.site_model`. It is fitted here if the marks have changed."""
        episodes = self._list_active_episodes()
        if episodes != self._fitted_episodes:
            self._fitted_episodes = episodes
            try:
                self._model = self._fit_model(episodes) if episodes else None
                self._has_fit_failed = False
            except (ShoutwatchError, ValueError) as error:
                log.warning("the site model in %s is not applied: %s", self._directory.path, error)
                self._model = None
                self._has_fit_failed = True
        return self._model

    @property
    def state(self) -> str:
        """One of "none", "active", "limited", "inactive" and "damaged"."""
        model = self.model
        if self._directory.damaged_keys or not self._directory.is_readable or self._has_fit_failed:
            return "damaged"
        if model:
            return "limited" if self.sensitivity in model.limited_sensitivities else "active"
        return "inactive" if self.marks or self._directory.newer_keys else "none"

    def add_event(self, episode: str, output: Started | Ended | Suppressed) -> None:
        """Keep the features of `output`, so that `episode` can be marked later.

        If they cannot be written, that is logged, and they are kept in memory.
        """
        network = self._bundle.network_id
        if not network or not output.features:
            return
        key = get_episode_key(episode)
        stored = self._directory.episodes.get(key)
        if stored and stored.network == network:
            stored = stored.add_event(output.event, output.features)
        elif stored and stored.verdict != "none":  # the model changed during a marked episode
            return
        else:
            stored = StoredEpisode.create(
                episode, network, self._clock(), output.event, output.features
            )
        try:
            self._directory.save(stored)
            self._has_write_failed = False
        except OSError as error:
            if not self._has_write_failed:
                log.warning("cannot write to %s: %s", self._directory.path, error.strerror)
            self._has_write_failed = True
            self._directory.episodes[key] = stored
        self._delete_expired()

    def set_mark(self, episode: str, verdict: str) -> bool:
        """Give `verdict` to the events of `episode` so far, and return whether that is a change.

        "none" withdraws a mark. Raise MarkRejected if the mark cannot be applied.
        """
        if verdict not in VERDICTS:
            raise MarkRejected(f"the verdict must be one of {', '.join(VERDICTS)}")
        stored = self._directory.episodes.get(get_episode_key(episode))
        if not stored:
            check_learnable(self._bundle)
            raise MarkRejected(
                f"unknown episode; the features of at most {MAX_UNMARKED_EPISODES} episodes are "
                f"kept, for {RETENTION_S // 86_400} days"
            )
        marked = stored.set_verdict(verdict)
        if (marked.verdict, marked.marked_until_s) == (stored.verdict, stored.marked_until_s):
            return False
        try:
            self._directory.save(marked)
        except OSError as error:
            raise MarkRejected(f"cannot store the mark: {error.strerror}") from error
        self._delete_expired()
        return True

    def refresh(self) -> bool:
        """Take over changes by other processes, and delete what has expired.

        Return whether `marks` or `state` has changed.
        """
        previous = (self.marks, self.state)
        self._directory.synchronize()
        self._delete_expired()
        return (self.marks, self.state) != previous

    def _list_episodes(self, is_marked: bool) -> list[StoredEpisode]:
        episodes = self._directory.episodes.values()
        selected = [stored for stored in episodes if (stored.verdict != "none") == is_marked]
        return sorted(selected, key=lambda stored: (stored.time, stored.episode))

    def _list_active_episodes(self) -> list[StoredEpisode]:
        """Return the marked episodes whose features come from the bundle's network."""
        marked = self._list_episodes(is_marked=True)
        return [stored for stored in marked if stored.network == self._bundle.network_id]

    def _fit_model(self, episodes: list[StoredEpisode]) -> SiteModel:
        self._reference = self._reference or load_site_reference(self._bundle)
        blocks: dict[str, list[BlockFeatures]] = {"false": [], "real": []}
        for stored in episodes:
            blocks[stored.verdict].append(stored.marked_features)
        return fit_site_model(self._reference, blocks["false"], blocks["real"])

    def _delete_expired(self) -> None:
        directory = self._directory
        oldest_time = self._clock() - RETENTION_S
        unmarked = self._list_episodes(is_marked=False)
        expired = [stored for stored in unmarked if stored.time < oldest_time]
        expired += unmarked[:-MAX_UNMARKED_EPISODES]
        expired += self._list_episodes(is_marked=True)[:-MAX_MARKED_EPISODES]
        for key in {get_episode_key(stored.episode) for stored in expired}:
            del directory.episodes[key]  # memory stays bounded on a read-only disk too
            with suppress(OSError):
                directory.delete(key)
        for key in list(directory.damaged_keys):
            with suppress(OSError):
                if directory.get_path(key).stat().st_mtime < oldest_time:
                    directory.delete(key)
