"""The built-in backends. They use only what pgworld offers to any plug-in."""
