"""Changes an installed sensor's settings, and transfers its bundles and clips."""
