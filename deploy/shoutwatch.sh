#!/bin/sh
# Installed as /usr/local/bin/shoutwatch. Under sudo it runs as the service's user, with the
# service's config and state directory, so that it creates no files owned by root.
case $(id -un) in
root) exec setpriv --reuid shoutwatch --regid shoutwatch --init-groups --reset-env "$0" "$@" ;;
shoutwatch) export STATE_DIRECTORY=/var/lib/shoutwatch ;;
esac
exec /opt/shoutwatch/venv/bin/shoutwatch "$@"
