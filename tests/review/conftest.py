from tests.operations.conftest import command  # noqa: F401
