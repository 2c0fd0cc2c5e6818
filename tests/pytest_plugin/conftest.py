from support.suites import suite  # noqa: F401
