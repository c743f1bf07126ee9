"""RolloutTurns resources into Kubernetes objects. Pure."""
