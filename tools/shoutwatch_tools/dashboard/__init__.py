"""A web page for a fleet: rooms and alerts now, their history, and clips to label."""
