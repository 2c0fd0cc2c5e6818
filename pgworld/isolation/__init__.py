"""What a rank owns, one file for each kind of state."""
