"""What shortens a start, and where its time went."""
