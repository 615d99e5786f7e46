"""Enrolment of people's recordings into a speakers directory."""
