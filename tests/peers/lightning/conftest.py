from tests.integrations.runs import cheap_forks, slow_saves  # noqa: F401
