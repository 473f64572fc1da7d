import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cmt_dense import CMT
from cmt_dense.models import VARIANTS
from cmt_dense.models.weights import PUBLISHED_FILES, convert_published
from tests import published

pytestmark = pytest.mark.cuda
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def run(backbone, images, dtype=None):
    """The maps, the gradient of the bias tables, and that of all parameters."""
    with torch.autocast(images.device.type, dtype, enabled=dtype is not None):
        maps = backbone(images)
    sum(level.float().square().mean() for level in maps).backward()
    grads = {name: parameter.grad.flatten() for name, parameter in backbone.named_parameters()}
    tables = [grad for name, grad in grads.items() if name.endswith("table")]
    return [
        t.detach().float().cpu() for t in (*maps, torch.cat(tables), torch.cat([*grads.values()]))
    ]


@pytest.mark.parametrize("resize", ["grid", "flat"])
@pytest.mark.parametrize("arch", VARIANTS)
def test_outputs_and_gradients_match_the_cpu(arch, resize):
    backbone = CMT(arch, bias_resize=resize).eval()
    if arch in PUBLISHED_FILES:
        backbone.load_state_dict(convert_published(published.weights(arch)))
    else:
        for name, parameter in backbone.named_parameters():
            if name.endswith("table"):
                torch.nn.init.normal_(parameter)
    images = torch.randn(2, 3, 75, 130)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), sdpa_kernel(FUSED):
        found = run(copy.deepcopy(backbone).cuda(), images.cuda())
    for value, expected in zip(found, run(backbone, images), strict=True):
        assert (value - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("arch", VARIANTS)
def test_autocast_takes_a_fused_kernel(arch, dtype):
    backbone, images = CMT(arch).cuda().eval(), torch.randn(2, 3, 160, 224, device="cuda")
    with sdpa_kernel(FUSED):  # raises if the shapes would need the unfused fallback
        found = run(copy.deepcopy(backbone), images, dtype)
        with torch.autocast("cuda", dtype):
            fused = copy.deepcopy(backbone).fuse()(images)[-1].float().cpu()
    assert (fused - found[3]).norm() < 0.05 * found[3].norm()
    assert all(value.isfinite().all() for value in found)
    for level, expected in zip(found[:4], run(backbone, images), strict=False):
        assert (level - expected).norm() < 0.05 * expected.norm()
