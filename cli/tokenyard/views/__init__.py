"""What `status` and `explain` print."""
