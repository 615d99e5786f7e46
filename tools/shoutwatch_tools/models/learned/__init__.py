"""The detector with a learned front end."""
