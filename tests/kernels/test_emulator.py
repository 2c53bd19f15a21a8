"""The emulator of AMD's GPUs, on kernels whose results and work are known without it."""

import re
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import emulator_cases
from batchgen_kernels.emulator import Emulator, Fault, UnknownInstruction, without_barriers

pytestmark = pytest.mark.slow

TARGETS = ("gfx90a", "gfx942", "gfx950")
FP8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
every_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture
def launch(child):
    """Tensors travel to the child in shared memory, so that its writes show here."""
    torch.manual_seed(0)
    return partial(child, emulator_cases.launch)


def small_integers(*shape, dtype):
    """Sums of their products are exact, in whatever order."""
    return torch.randint(-7, 8, shape).float().to(dtype)


@pytest.mark.parametrize(
    ("target", "dtype", "size"),
    [
        *((target, torch.bfloat16, 64) for target in TARGETS),
        *((target, dtype, 32) for target, dtype in FP8.items()),
        ("gfx90a", torch.float8_e5m2, 32),
        ("gfx90a", torch.int8, 32),
        ("gfx942", torch.float16, 32),
        ("gfx950", torch.int8, 64),
    ],
)
def test_a_matmul_matches_torch_and_its_multiply_adds_are_counted(launch, target, dtype, size):
    a, b = small_integers(size, 256, dtype=dtype), small_integers(256, size, dtype=dtype)
    out = torch.zeros(size, size, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    # A wave for each 32 x 32 results. More would repeat each other's work.
    done = launch(
        target, "matmul", (1,), a, b, out, size, size, 256, 128, num_warps=size**2 // 1024
    )
    assert torch.equal(out.float(), a.float() @ b.float())
    assert done["counts"]["matmul"]["matrix multiply-adds"] == size * size * 256


def test_a_matmul_of_four_rows_matches_torch(launch):
    a, b = small_integers(4, 64, dtype=torch.half), small_integers(64, 64, dtype=torch.half)
    out = torch.zeros(4, 64)
    launch("gfx942", "matmul", (1,), a, b, out, 4, 64, 64, 64, num_warps=1)
    assert torch.equal(out, a.float() @ b.float())


@pytest.mark.parametrize(
    ("target", "kind", "size"),
    [
        ("gfx942", "bf16", 16),
        ("gfx950", "bf16", 16),
        ("gfx950", "e4m3", 16),
        ("gfx950", "e2m1", 32),
    ],
)
def test_a_matmul_with_mxfp4_weights_matches_torch(launch, target, kind, size):
    def mx(kind):
        scales = torch.randint(126, 129, (size, 4), dtype=torch.uint8)
        if kind == "e2m1":
            data = torch.randint(256, (size, 64), dtype=torch.uint8)
            values = FP4_VALUES[torch.stack([data & 15, data >> 4], 2).flatten(1).long()]
        elif kind == "e4m3":
            values = data = small_integers(size, 128, dtype=torch.float8_e4m3fn)
        else:
            data = small_integers(size, 128, dtype=torch.bfloat16)
            return data, None, data.float()
        return data, scales, values.float() * 2 ** (scales - 127.0).repeat_interleave(32, 1)

    (*a, a_values), (*b, b_values), out = mx(kind), mx("e2m1"), torch.zeros(size, size)
    launch(target, "mx_matmul", (1,), *a, *b, out, kind, size, num_warps=1)
    assert torch.equal(out, a_values @ b_values.T)


@every_target
def test_a_softmax_in_bfloat16_matches_torch(launch, target):
    x, out = torch.randn(2, 1024).bfloat16(), torch.zeros(2, 1024).bfloat16()
    launch(target, "softmax", (2,), x, out, 1024)
    assert_close(out, x.float().softmax(1).bfloat16(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("target", FP8)
def test_fp8_rounds_as_in_torch_and_saturates(launch, target):
    exact = torch.arange(256, dtype=torch.uint8).view(FP8[target]).float().nan_to_num().sort()[0]
    ties, largest = (exact + exact.roll(1)) / 2, exact[-1]
    x = torch.cat([exact, ties, ties * 1.001, ties * 0.999, exact * 3])
    narrow, wide = torch.zeros(len(x)).to(FP8[target]), torch.zeros(len(x)).bfloat16()
    launch(target, "copy", (5,), x, narrow, len(x), num_warps=1)
    launch(target, "copy", (5,), narrow, wide, len(x), num_warps=1)
    expected = x.clamp(-largest, largest).to(FP8[target])
    assert torch.equal(narrow.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(wide, expected.bfloat16())


@every_target
def test_histograms_gathers_sorts_and_scans_match_torch(launch, target):
    x, out = torch.randint(128, (128,)), torch.zeros(4, 128, dtype=torch.int32)
    launch(target, "rank", (1,), x.int(), out, 128, num_warps=2)
    expected = [x.bincount(minlength=128), x[x], x.sort()[0], x.cumsum(0)]
    assert out.tolist() == [row.tolist() for row in expected]


@pytest.mark.parametrize(
    ("target", "dtype"), [("gfx90a", torch.int32), ("gfx942", torch.int32), ("gfx950", torch.int64)]
)
def test_atomics_count_every_lane_and_return_the_old_value(launch, target, dtype):
    values, bins = (
        torch.randint(-99, 99, (256,), dtype=dtype),
        torch.randint(8, (256,), dtype=dtype),
    )
    x, swapped, tickets = values.clone(), bins.clone(), torch.zeros_like(values)
    out, olds = torch.zeros(5, 8, dtype=dtype), torch.zeros(2, 256, dtype=dtype)
    launch(target, "scatter", (2,), x, swapped, out, olds, tickets, 128, 8, num_warps=2)
    assert torch.equal(x, bins) and torch.equal(swapped, values)
    for index in range(8):
        members, union = [0, *values[bins == index].tolist()], 0
        for member in members:
            union |= member
        count = len(members) - 1
        assert out[:, index].tolist() == [sum(members), min(members), max(members), union, count]
        assert set(olds[:, bins == index].flatten().tolist()) <= set(members)
        assert sorted(tickets[bins == index].tolist()) == list(range(count))


def test_inline_assembly_permutes_bytes(launch):
    x = torch.tensor([0x87060504, 0x03020100, 0x0B0C0501]).int().repeat_interleave(64)
    out = torch.zeros(64, dtype=torch.int32)
    launch("gfx942", "assemble", (1,), x, out, "v_perm_b32 $0, $1, $2, $3", num_warps=1)
    assert out.view(torch.uint8).tolist() == [0x01, 0x05, 0x00, 0xFF] * 64


@pytest.mark.parametrize(
    "code", ["v_lerp_u8 $0, $1, $2, $3", "v_add_f32_e64 $0, $1, $2 mul:2", "s_memtime vcc"]
)
def test_an_unknown_instruction_or_modifier_is_named(launch, code):
    x = torch.zeros(192, dtype=torch.int32)
    with pytest.raises(UnknownInstruction, match=code.split()[0]):
        launch("gfx942", "assemble", (1,), x, x[:64], code, num_warps=1)


@every_target
@pytest.mark.parametrize(("short", "access"), [(0, "load"), (1, "store")])
def test_one_element_out_of_bounds_is_a_fault(launch, target, short, access):
    tensors = [torch.zeros(256 - (index == short)) for index in range(2)]
    launch(target, "copy", (1,), *tensors, 255)
    with pytest.raises(Fault, match=f"copy.*_{access}_.*out of bounds"):
        launch(target, "copy", (1,), *tensors, 257)


@every_target
@pytest.mark.parametrize("backwards", [False, True])
def test_a_kernel_without_its_barriers_has_races(launch, target, backwards):
    x, out = torch.randn(1, 1024).bfloat16(), torch.zeros(1, 1024).bfloat16()
    emulator = {"target": target, "backwards": backwards}
    launch(emulator, "softmax", (1,), x, out, 1024)
    with pytest.raises(Fault, match="races in shared memory"):
        launch(emulator | {"edit": without_barriers}, "softmax", (1,), x, out, 1024)


def test_reading_lds_before_a_load_into_it_has_landed_is_a_race(launch):
    a = small_integers(64, 256, dtype=torch.bfloat16)
    arguments = (a, a.T.contiguous(), torch.zeros(64, 64), 64, 64, 256, 128)
    (kernel,) = launch("gfx950", "matmul", (1,), *arguments)["compiled"]
    if not re.search(r"_load_.*lds", kernel.assembly):
        pytest.skip("This Triton doesn't load straight into LDS")
    without_waits = partial(re.sub, r"vmcnt\(\d+\)", "vmcnt(63)")
    with pytest.raises(Fault, match="load in flight"):
        launch({"target": "gfx950", "edit": without_waits}, "matmul", (1,), *arguments)


def test_a_register_that_was_never_written_holds_a_nan(launch):
    x, out = torch.zeros(192, dtype=torch.int32), torch.zeros(64, dtype=torch.int32)
    launch("gfx942", "assemble", (1,), x, out, "v_mov_b32 $0, v200", num_warps=1)
    assert out.view(torch.float32).isnan().all()


def test_backwards_reverses_the_order_of_workgroups(launch):
    last = torch.tensor([9], dtype=torch.int32)
    for backwards, expected in ((False, 2), (True, 0)):
        launch({"target": "gfx942", "backwards": backwards}, "record_order", (3,), last)
        assert last.item() == expected


@every_target
def test_the_counts_of_a_copy_are_those_worked_out_by_hand(launch, target):
    x, out = torch.randn(768), torch.zeros(768)
    done = launch(target, "copy", (3,), x, out, 720, num_warps=1)
    # In each of three waves, a lane moves its four floats at once. 12 lanes are masked.
    counts = done["counts"]["copy"]
    assert (counts["memory"], counts["loads"], counts["bytes loaded"]) == (6, 3, 720 * 4)
    assert counts["shared memory"] == counts["matrix multiply-adds"] == 0
    assert done["reads"] == [(720 * 4, 3), (0, 0)]
    assert done["launches"] == ["copy"] and done["counts again"] == {}
    assert torch.equal(out, x * (torch.arange(768) < 720))


def test_each_wave_counts_each_instruction_once(launch):
    def counts(code):
        x = torch.zeros(192, dtype=torch.int32)
        return launch("gfx942", "assemble", (3,), x, x[:64], code, num_warps=1)["counts"][
            "assemble"
        ]

    move = "v_mov_b32 $0, $1\n"
    more = counts(3 * move + "s_nop 0\nds_bpermute_b32 $0, $1, $2") - counts(move)
    assert more == {"vector": 6, "scalar": 3, "shared memory": 3}


@every_target
def test_arguments_of_every_kind_reach_the_kernel(launch, target):
    out, nested = torch.zeros(6, dtype=torch.int64), (1, (torch.tensor([5]), 100), 20)
    options = {"real": -2.5, "absent": None, "nested": nested, "flag": True}
    launch(target, "echo", (1, 3), out, -(2**40) - 3, **options)
    assert out.tolist() == [-(2**40) - 3, 1, 521, 1, -10, -21]


def test_an_empty_grid_does_nothing(launch):
    out = torch.zeros(256)
    done = launch("gfx942", "copy", (1, 0), torch.ones(256), out, 256)
    assert not out.any() and done["launches"] == [] and done["counts"] == {}


def test_a_tensor_over_4_gib_is_read_in_place(child):
    out, kernel = child(emulator_cases.copy_from_the_end_of_a_huge_tensor, "gfx942")
    assert out.tolist() == list(range(256)) and "global_load" in kernel.assembly


@pytest.mark.parametrize("target", [*TARGETS, "sm_90"])
def test_meta_tensors_are_only_compiled_and_the_kernel_is_described(launch, target):
    x = torch.empty(2, 1024, dtype=torch.bfloat16, device="meta")
    done = launch(target, "softmax", (2,), x, x, 1024)
    (kernel,) = done["compiled"]
    assert done["launches"] == ["softmax"] and done["counts"] == {}
    assert (kernel.name, kernel.constexprs, kernel.warps) == ("softmax", {"WIDTH": 1024}, 4)
    assert target in kernel.assembly and kernel.spills == 0 and 0 < kernel.registers <= 32
    assert kernel.waves_per_simd == (16 if target == "sm_90" else 8)


def test_shared_memory_limits_the_waves_on_a_simd(launch):
    a = torch.empty(64, 256, dtype=torch.bfloat16, device="meta")
    out = torch.empty(64, 64, device="meta")
    (kernel,) = launch("gfx942", "matmul", (1,), a, a, out, 64, 64, 256, 128)["compiled"]
    # A tile of each operand takes 16 KiB, so two workgroups of four waves fit in 64 KiB.
    assert (kernel.shared_bytes, kernel.waves_per_simd) == (32 * 1024, 2)


def test_nothing_runs_for_sm_90(launch):
    x = torch.zeros(2, 1024, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="meta tensors"):
        launch("sm_90", "softmax", (2,), x, x, 1024)


def test_leaving_the_emulator_restores_triton(child):
    assert child(emulator_cases.triton_is_restored_after_an_error)


def test_the_emulator_refuses_tritons_interpreter():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        Emulator("gfx942").install()
