"""Starts and ends worker processes, on this machine or on a Ray cluster."""
