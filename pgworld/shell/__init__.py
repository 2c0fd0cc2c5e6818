"""The commands of `pgworld`."""
