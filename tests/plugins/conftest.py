import pytest

import oprt


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """With no planning for absent GPUs, on which a CPU plugin's op would have no kernel."""
    with oprt.options(device=request.param):
        yield request.param
