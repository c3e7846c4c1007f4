"""Races, kills and long runs."""
