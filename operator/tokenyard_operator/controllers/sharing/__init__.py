"""Hosts: pods whose GPU the Models of a group share. `step` says who lives where."""
