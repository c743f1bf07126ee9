"""Answers that have tools or reasoning, on a pod's token routes.

`protocol/streams/token_routes.py` has the rules.
"""
