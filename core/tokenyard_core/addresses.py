"""Hosts in URLs.

This module is copied into engines' images, so it imports only the standard library.
"""


def url_host(host: str) -> str:
    """A name or an address as it stands before a port. One of IPv6 needs brackets."""
    return f"[{host.strip('[]')}]" if ":" in host else host
