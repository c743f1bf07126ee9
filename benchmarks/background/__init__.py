"""Flex and batch work beside online traffic."""
