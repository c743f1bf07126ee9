"""Keeping on a GPU what a request needs there: its adapter, or on a shared GPU its whole model.

Whoever runs beside the engine alone loads and evicts, so gateways need not agree. A request is
sent only under a lease, which is renewed while it runs and lapses if its gateway dies.
"""
