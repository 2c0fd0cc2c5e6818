"""From a c10d operator to a backend: interception, matching, checks and `Work`."""
