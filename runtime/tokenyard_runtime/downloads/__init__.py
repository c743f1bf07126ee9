"""Brings weights from any source into a cache that processes and pods share."""

from tokenyard_core.sources.errors import FetchError, Reason
from tokenyard_core.sources.selection import Want
from tokenyard_runtime.downloads.cache import Cache, Entry
from tokenyard_runtime.downloads.fetching import copy_name, fetch
from tokenyard_runtime.downloads.links import make_link
from tokenyard_runtime.downloads.peers import KeeperService
from tokenyard_runtime.downloads.transfer import DownloadProgress

__all__ = [
    "Cache",
    "DownloadProgress",
    "Entry",
    "FetchError",
    "KeeperService",
    "Reason",
    "Want",
    "copy_name",
    "fetch",
    "make_link",
]
