"""Clears a retired sensor's retained topics, which would show it as offline permanently."""

from contextlib import closing

from shoutwatch.config import Settings
from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.connection import Connection
from shoutwatch.reporting.login import read_login
from shoutwatch.reporting.topics import list_retained_topics, make_topic


def clear_retained_topics(sensor_id: str, settings: Settings) -> list[str]:
    """Clear the retained topics of `sensor_id`, using the broker login in `settings`.

    Return the topics that held a message, among those that this login may read.
    """
    topics = list_retained_topics(sensor_id)
    with closing(Connection(read_login(settings))) as connection:
        retained_payloads = _read_retained_payloads(connection, topics)
        if retained_payloads.get(make_topic(sensor_id, "status")) == b"online":
            raise ShoutwatchError(
                f"{sensor_id} is still connected, and would write its topics again. Switch it off, "
                "or give the broker a password file without it; then run this again"
            )
        refusals = [
            f"{topic} ({reason})"
            for topic in topics
            if (reason := connection.publish(topic, b"", retain=True))
        ]
    if refusals:
        raise ShoutwatchError(
            f"the broker refused to clear {', '.join(refusals)}. Check its ACL: after an upgrade, "
            "run `fleet write` and copy broker/shoutwatch.acl to the broker; then run this again"
        )
    return list(retained_payloads)


def _read_retained_payloads(connection: Connection, topics: list[str]) -> dict[str, bytes]:
    """Return the retained payload of each of `topics` that has one, by topic."""
    connection.subscribe(dict.fromkeys(topics, 0))
    # The second SUBACK arrives after all retained messages of the first subscription.
    connection.subscribe({topics[0]: 0})
    return {
        message.topic: bytes(message.payload)
        for message in iter(lambda: connection.receive(0), None)
    }
