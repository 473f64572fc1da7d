import pytest

from cmt_dense.kernels import library
from cmt_dense.kernels.builds import BUILDS
from tests.helpers import using_kernels


@pytest.fixture(scope="module", params=BUILDS, ids=lambda build: build.name)
def build(request):
    """Each build that this machine can run."""
    if library.chosen().library is None:
        pytest.skip(f"needs the native kernels, and has {library.chosen().description}")
    if request.param not in library.runnable_builds():
        pytest.skip(f"needs a processor with {request.param.title}")
    with using_kernels(request.param.name):
        yield
