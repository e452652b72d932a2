from tests.guard.conftest import module_stack, stack  # noqa: F401
