"""Stores the alerts that users mark as false or real, and fits a site model to them."""
