"""The script's own Triton kernels: what they write, and launching them again."""

import pytest
from halomem import _native
from jobs import WIDTH, Rebuilding, digest, growth, in_child

import torch

triton = pytest.importorskip("triton", reason="needs Triton")
import triton_kernels as kernels  # noqa: E402

INTEGERS = {"width", "count", "which"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "constants", "written"),
    [
        ("norm", {"BLOCK": 128}, [True, False, False, True]),
        ("gate", {"IN_PLACE": False, "BLOCK": 128}, [False, False, True]),
        ("gate", {"IN_PLACE": True, "BLOCK": 128}, [False, True, False]),
        ("either", {}, [True, True, False]),
        ("walk", {}, [True, False]),
        ("count_calls", {"BLOCK": 128}, None),
        ("through_a_table", {}, None),
    ],
)
def test_what_a_kernel_writes_is_read_from_its_code(name, constants, written):
    def code():
        kernel = getattr(kernels, name)
        signature = {
            it: "constexpr" if it in constants else "i32" if it in INTEGERS else "*fp32"
            for it in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm[
            "ttir"
        ]

    assert _native.pointers_written_by(in_child(code)) == written


class Fused(torch.autograd.Function):
    """Only kernels make its result. Its gradient depends on all that they have made."""

    @staticmethod
    def forward(context, x, weight, how, calls):
        normed, scales = torch.empty_like(x), x.new_empty(len(x))
        kernels.norm[(len(x),)](normed, x, weight, scales, WIDTH, BLOCK=WIDTH)
        out = normed.clone() if how == "in place" else torch.empty_like(x)

        def grid(constants):
            calls.append(1)
            return (triton.cdiv(x.numel() - WIDTH, constants["BLOCK"]),)

        out[0] = 1
        kernels.gate[grid](
            normed[1:], out[1:] if how == "in place" else x[1:], out=out[1:],
            count=x.numel() - WIDTH, IN_PLACE=how == "in place",
        )  # fmt: skip
        context.save_for_backward(x, normed, scales)
        return out

    @staticmethod
    def backward(context, gradient):
        x, normed, scales = context.saved_tensors
        return gradient * (x.tanh() + normed.tanh()), gradient.T @ scales, None, None


@pytest.mark.parametrize("how", ["apart", "in place"])
def test_its_results_are_rebuilt_and_its_grid_runs_once(gpu, how):
    def job():
        weight, calls = torch.randn(WIDTH, device="cuda", requires_grad=True), []

        def step():
            x = gpu.batch()
            for _ in range(9):
                x = Fused.apply(x, weight, how, calls)
            x.sum().backward()

        for _ in range(3):
            step()
        return weight.grad, len(calls), growth(step, "bytes_moved")

    Rebuilding(gpu).like_stock(job, budget=16 * gpu.activation)


def test_one_with_an_atomic_runs_once(gpu):
    def job():
        counter, weight = torch.zeros(1, device="cuda"), gpu.batch().requires_grad_()
        for _ in range(3):
            loss = 0
            for _ in range(16):
                x, out = gpu.batch(), torch.empty_like(weight)
                kernels.count_calls[(x.numel() // 1024,)](counter, x, out, BLOCK=1024)
                loss = loss + (out * weight).sum()
            loss.backward()
        return counter, weight.grad

    gpu.like_stock(job)


def test_a_launch_fixes_only_the_address_that_its_grid_takes(gpu):
    def job():
        gpu.train(gpu.mlp())
        counter, x, out = torch.zeros(1, device="cuda"), gpu.batch(), gpu.batch()
        kernels.count_calls[(1,)](counter, x, out, BLOCK=1024)
        before = [_native.can_move(it) for it in (x, out)]
        kernels.count_calls[lambda it: (min(it["x"].data_ptr(), 1),)](counter, x, out, BLOCK=1024)
        return before, [_native.can_move(it) for it in (x, out)]

    assert gpu.run(job)[0] == digest(([True, True], [False, True]))
