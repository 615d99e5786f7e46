"""The broker's address, credentials and TLS context."""

import os
import ssl
from dataclasses import dataclass, field

from shoutwatch.addresses import BrokerAddress, read_password
from shoutwatch.config import MqttSettings, Settings
from shoutwatch.errors import UsageError


@dataclass(frozen=True)
class Login:
    broker: BrokerAddress
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None


def read_login(settings: Settings) -> Login:
    """Read the credentials and certificates that `settings` refers to. Raises UsageError.

    Environment variables override the config. With a password, the user name defaults to the id.
    """
    mqtt = settings.mqtt
    if not mqtt.broker:
        raise UsageError("no broker is set; give --broker, or mqtt.broker in the config")
    password = os.environ.get("SHOUTWATCH_MQTT_PASSWORD") or mqtt.password
    if not password and mqtt.password_file:
        password = read_password("mqtt.password_file", mqtt.password_file)
    username = os.environ.get("SHOUTWATCH_MQTT_USERNAME") or mqtt.username
    username = username or (settings.id if password else None)
    return Login(
        mqtt.broker, username, password, _create_tls_context(mqtt) if mqtt.broker.tls else None
    )


def _create_tls_context(mqtt: MqttSettings) -> ssl.SSLContext:
    def reject_passphrase() -> str:
        raise UsageError("mqtt.key_file has a passphrase; remove it with `openssl pkey`")

    files_description = f"mqtt.ca_file {mqtt.ca_file}"
    try:
        context = ssl.create_default_context(cafile=mqtt.ca_file)
        # Python 3.13 would reject most private CAs, which lack the extensions that it requires.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if mqtt.cert_file:
            files_description = (
                f"mqtt.cert_file {mqtt.cert_file} with the key {mqtt.key_file or 'inside it'}"
            )
            context.load_cert_chain(mqtt.cert_file, mqtt.key_file, reject_passphrase)
    except OSError as error:
        raise UsageError(
            f"cannot load {files_description}: {error.strerror}; give PEM files"
        ) from None
    return context
