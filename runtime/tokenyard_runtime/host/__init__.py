"""The supervisor of a host, whose GPUs Models share. `tokenyard_core.wire.host` is its interface.

`tokenyard inject` copies this package into the engine's image, with the few other modules
that it uses. Besides those it needs only aiohttp and msgspec, which vLLM has. `fetcher` is the
exception, and runs in tokenyard's own image.
"""
