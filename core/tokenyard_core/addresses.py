"""Hosts in URLs."""


def url_host(host: str) -> str:
    """A name or an address as it stands before a port. One of IPv6 needs brackets."""
    return f"[{host.strip('[]')}]" if ":" in host else host
