"""The exceptions of a broker connection, and the diagnosis of a failed attempt to connect."""

import socket
import ssl

from paho.mqtt.reasoncodes import ReasonCode

from shoutwatch.errors import ShoutwatchError
from shoutwatch.reporting.login import Login

# Bad user name or password, and not authorized (MQTT 5 section 3.2.2.2).
_LOGIN_REFUSED_CODES = (134, 135)


class BrokerError(ShoutwatchError):
    """The connection could not be made, or is lost."""


class LoginRefusedError(BrokerError):
    """Authentication or certificate verification failed, so a retry is unlikely to succeed."""


def translate_connect_error(login: Login, error: OSError) -> BrokerError:
    """Return the exception to raise for an `error` of the socket or the TLS handshake."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return LoginRefusedError(
            f"{login.broker}: its certificate failed verification ({error.verify_message}); "
            "check mqtt.ca_file, that the certificate names this host, and this machine's clock"
        )
    if isinstance(error, ssl.SSLError | ConnectionResetError):
        cause = (
            f"the TLS handshake failed ({getattr(error, 'reason', None) or error.strerror}); "
            "check that the port uses TLS, and the client certificate if the broker requires one"
        )
    elif isinstance(error, socket.gaierror):
        cause = f"cannot look up that name ({error.strerror}); check mqtt.broker and the network"
    else:
        cause = f"cannot connect ({error.strerror or error}); is the broker running, and reachable?"
    return BrokerError(f"{login.broker}: {cause}")


def make_missing_connack_error(login: Login, last_error_log: str) -> BrokerError:
    """Return the exception for a broker that sent no CONNACK. `last_error_log` is paho's."""
    if not login.tls:
        return BrokerError(
            f"{login.broker}: no MQTT 5 answer; if that port uses TLS, write mqtts://"
        )
    return BrokerError(
        f"{login.broker}: the broker disconnected after the TLS handshake "
        f"({last_error_log or 'no reason given'}); it may require a client certificate, "
        "or not trust this one: check mqtt.cert_file"
    )


def check_connack(login: Login, reason: ReasonCode) -> None:
    """Raise if the CONNACK's `reason` is a refusal."""
    if reason.value in _LOGIN_REFUSED_CODES:
        user_description = f"user {login.username!r}" if login.username else "no user name"
        raise LoginRefusedError(
            f"{login.broker} refused the login with {user_description} ({reason}); "
            "check mqtt.username and the password, or the client certificate"
        )
    if reason.is_failure:
        advice = "; it must speak MQTT 5" if "protocol" in str(reason).lower() else ""
        raise BrokerError(f"{login.broker} refused the connection ({reason}){advice}")
