"""Keeps the dashboard at one address, so that an open page outlives a restart behind it."""
