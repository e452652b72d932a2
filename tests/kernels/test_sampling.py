import pytest

from tests.kernels.draws import DrawChecks


class TestDraw(DrawChecks):
    @pytest.fixture
    def device(self):
        return "cpu"
