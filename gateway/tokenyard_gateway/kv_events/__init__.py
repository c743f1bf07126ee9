"""Learns what an engine's cache really holds from its KV events. See docs/routing.md."""
