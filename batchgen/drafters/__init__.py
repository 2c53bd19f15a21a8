"""Drafters, one a file. base.py has their interface, and registry.py chooses them for a job."""
