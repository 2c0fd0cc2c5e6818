"""What runs in the process of a rank, whichever host placed it there."""
