"""Blocks that measure what ranks do: their calls, and their memory."""
