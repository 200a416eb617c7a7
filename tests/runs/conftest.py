from tests.manager.conftest import no_unexpected_warning, root  # noqa: F401
