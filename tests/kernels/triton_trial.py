"""Run by test_triton.py in a process of its own, since Triton chooses its mode as it loads."""

import sys

import torch

from cmt_dense.kernels import attention, triton_attention


def compare(device, dtypes):
    from tests.kernels.cases import attention_inputs, results

    def by_triton(q, k, v, table, down, across):
        q, k, v, table, factor = (x.to(device) for x in (q, k, v, table, torch.kron(down, across)))
        return triton_attention.native(q, k, v, table, factor).cpu()

    torch.manual_seed(0)
    for sizes, grid, native in [
        ((2, 70, 2, 46), (9, 8), (5, 5)),
        ((1, 130, 1, 76), (3, 2), (8, 8)),
        ((1, 1, 3, 5), (1, 1), (1, 2)),
    ]:
        inputs = attention_inputs(*sizes, grid, native)
        expected = results(attention.plain, inputs, torch.float64)
        for dtype in dtypes:
            tolerance = 3e-5 if dtype == torch.float32 else 12 * torch.finfo(dtype).eps
            for ours, theirs in zip(results(by_triton, inputs, dtype), expected, strict=True):
                assert (ours - theirs).abs().max() < tolerance * (1 + theirs.abs().max()), sizes


def compile_for(capability, dtype, width=64, rank=49):
    """Each program's machine code."""
    import triton
    from triton.backends.compiler import GPUTarget

    from cmt_dense.kernels import triton_programs

    element = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}[dtype]
    constants = triton_attention.constants(width, rank, dtype)
    types = dict.fromkeys(["totals", "means", "d_tables", "d_k_all", "d_v_all"], "*fp32")
    types |= dict.fromkeys(["queries", "keys", "heads"], "i32") | {"scale": "fp32"}
    types |= dict.fromkeys(constants, "constexpr")
    for name in ("attend", "by_queries", "by_keys"):
        program = getattr(triton_programs, name)
        signature = {argument: types.get(argument, element) for argument in program.arg_names}
        pointers = (n for n, kind in enumerate(signature.values()) if kind.startswith("*"))
        aligned = {(n,): [["tt.divisibility", 16]] for n in pointers}
        source = triton.compiler.ASTSource(program, signature, constants, aligned)
        yield triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": 2})


if __name__ == "__main__":
    triton_attention._ENOUGH_PROGRAMS = int(sys.argv[1])
    compare("cpu", [torch.float32, torch.float16])
