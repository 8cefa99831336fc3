import pytest


@pytest.fixture(autouse=True)
def one_thread(torch):
    """The reference's arrays are small, and the tests run side by side."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
