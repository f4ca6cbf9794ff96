"""A few Triton kernels compile to what their speed and their launches rest on. `make matrix` compiles them all."""

import os
import pickle
import re
import subprocess
import sys
import threading
import warnings

import pytest
import torch

from undivided.backends.common.builds import Features
from undivided.core import devices

triton = pytest.importorskip("triton")

from undivided.backends.triton import compiler, launch, precompile, signatures, tiles  # noqa: E402
from undivided.backends.triton.variants import Variant  # noqa: E402


def build(architecture, name, features):
    found = precompile.builds(devices.ARCHITECTURES[architecture], [torch.bfloat16], [(128, 128)], False, features)
    return next(each for each in found if re.search(name, each.name))


@pytest.mark.parametrize(
    ("architecture", "name", "features", "product"),
    [
        ("sm_90", "^forward.*_64x", Features(mask=True), "wgmma.mma_async"),
        ("sm_86", "^backward.*by_keys", Features(bias=True), "mma.sync"),
        ("sm_80", "^forward.*_16x", Features(fp8_cache=True, page=16), "mma.sync"),
    ],
)
def test_main_loops_are_pipelined_and_fit(architecture, name, features, product):
    chosen = pickle.loads(pickle.dumps(build(architecture, name, features)))
    assert chosen.compile().shared_bytes <= devices.typical(architecture).shared_bytes
    ptx = compiler.build(chosen.compile.args[0]).asm["ptx"]
    assert product in ptx
    assert re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("sm_80", "d576_v512_32x32_v_in_k"),
        ("sm_86", "d576_v512_16x32_v_in_k"),
        ("sm_86", "d576_v512_16x32"),
        ("sm_89", "d576_v512_16x32_fp8_paged_v_in_k"),
        ("sm_90", "d64_v64_128x64_paged_tree"),
    ],
)
def test_latent_heads_and_trees_fit_with_all_their_stages(architecture, name):
    found = precompile.builds(devices.ARCHITECTURES[architecture], [torch.bfloat16], [(64, 64)], True)
    chosen = next(each for each in found if each.name == f"forward_bfloat16_{name}")
    report, (config,) = chosen.compile(), chosen.compile.args
    assert report.shared_bytes <= devices.typical(architecture).shared_bytes
    assert report.spill_bytes <= 256
    assert not report.faults
    assert compiler.build(config).metadata.num_stages == config.tiles.stages


@pytest.mark.parametrize("options", [{"tree": True}, {"intervals": 5}, {"dim": 571}], ids=str)
def test_latent_loops_that_are_not_pipelined_fit_the_smallest_cards(options):
    variant = Variant((8, 6), torch.bfloat16, 576, 512, v_in_k=True)._replace(**options)
    assert (
        compiler.build(tiles.forward(variant, tiles.ANY_ROWS)).metadata.shared <= devices.typical("sm_86").shared_bytes
    )


@pytest.mark.parametrize(
    ("architecture", "options", "product"),
    [
        ("sm_80", {}, r"mma\.sync\S*bf16"),
        ("sm_86", {"bias": torch.float32, "scaled": True}, r"mma\.sync\S*bf16"),
        ("sm_90", {}, r"wgmma\.mma_async\S*bf16"),
        ("sm_90", {"tf32": True}, r"wgmma\.mma_async\S*tf32"),
        ("sm_100", {}, r"mma\.sync\S*bf16"),
    ],
)
def test_float32_runs_on_the_tensor_cores_and_fits(architecture, options, product):
    variant = Variant(devices.ARCHITECTURES[architecture], torch.float32, 128, 128, **options)
    for config in (tiles.forward(variant, tiles.ANY_ROWS), tiles.backward(variant, "")[1]):
        report, compiled = precompile.precompile(config), compiler.build(config)
        assert report.shared_bytes <= devices.typical(architecture).shared_bytes
        assert not report.faults
        assert re.search(product, compiled.asm["ptx"])


@pytest.mark.parametrize("tf32", [False, True], ids=["terms", "tf32"])
@pytest.mark.parametrize("dim", [64, 128])
def test_hopper_s_float32_tiles_leave_room_for_a_bias_and_its_gradient(dim, tf32):
    options = {"bias": torch.float32, "scaled": True, "bits": True, "dropout": True, "tf32": tf32}
    by_queries = tiles.backward(Variant((9, 0), torch.float32, dim, dim, **options), "qk")[0]
    assert compiler.build(by_queries).metadata.shared <= devices.typical("sm_90").shared_bytes


def config_of(architecture, name, features):
    return build(architecture, name, features).compile.args[0]


@pytest.mark.parametrize(
    ("architecture", "name", "features"),
    [
        ("sm_90", "^forward.*_64x", Features(mask=True)),
        ("sm_80", "^forward.*_16x", Features(fp8_cache=True, page=16)),
        ("sm_86", "^backward.*by_keys", Features(bias=True)),
        ("sm_90", "^merge", Features()),
        ("sm_100", "^make_bits", Features(mask=True)),
        ("sm_120", "^make_plan", Features(mask=True)),
    ],
)
def test_a_compiled_kernel_takes_what_a_launch_gives_it(architecture, name, features):
    config = config_of(architecture, name, features)
    compiled = compiler.build(config)
    entry, declarations, directives = re.search(
        r"\.entry (\w+)\((.*?)\)(.*?)\{", compiled.asm["ptx"], re.DOTALL
    ).groups()
    taken = [(int(re.search(r"\.param \.[ufb](\d+) ", x)[1]), ".ptr" in x) for x in declarations.split(",")]
    given = [(8 * scalar.size, scalar.type.startswith("*")) for scalar in signatures.scalars(config)]
    assert taken == [*given, (64, True), (64, True)]
    metadata = compiled.metadata
    assert entry == metadata.name
    assert re.search(r"\.reqntid (\d+)", directives)[1] == str(32 * metadata.num_warps)
    assert (metadata.num_ctas, metadata.launch_pdl, metadata.launch_cooperative_grid) == (1, False, False)
    assert not [*launch.faults(config, compiled)]


def test_a_kernel_with_other_parameters_is_not_launched():
    config = config_of("sm_120", "^make_plan", Features(mask=True))
    compiled = compiler.build(config)
    compiled.asm["ptx"] = compiled.asm["ptx"].replace(".param .u32", ".param .u64 more, .param .u32", 1)
    assert [*launch.faults(config, compiled)] == [
        "takes other parameters than Triton 3.5 to 3.9 give it: upgrade Undivided"
    ]


def test_kernels_compile_side_by_side_and_leave_the_process_as_it_was(tmp_path, monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    configs = [config_of("sm_80", name, Features(mask=True)) for name in ("^make_bits", "^make_plan")]
    meeting, assemble = threading.Barrier(len(configs) + 1, timeout=60), CUDABackend.make_cubin

    def meet_and_assemble(*arguments):
        meeting.wait()
        return assemble(*arguments)

    def settings():
        return triton.knobs.cache.dir, os.environ.get("TRITON_CACHE_DIR"), [*warnings.filters]

    monkeypatch.setattr(CUDABackend, "make_cubin", meet_and_assemble)
    monkeypatch.setattr(compiler, "_started", {})
    monkeypatch.setenv("UNDIVIDED_CACHE_DIR", str(tmp_path))
    before = settings()
    compiler.compile_soon(configs)
    assert settings() == before
    meeting.wait()
    assert all(compiler.build(config).kernel for config in configs)
    assert len(list(tmp_path.glob("triton/*/*.cubin"))) == len(configs)


def test_kernels_land_in_our_cache_and_others_do_not(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_CACHE_DIR", str(tmp_path))
    before = triton.knobs.cache.dir
    report = build("sm_80", "^make_plan", Features(mask=True)).compile()
    assert report.registers > 0
    assert len(list(tmp_path.glob("triton/*/make_plan.cubin"))) == 1
    assert triton.knobs.cache.dir == before


def test_cache_keys_do_not_depend_on_what_a_process_compiled_first():
    code = """
import sys, torch, triton
from undivided.backends.triton import compiler, signatures, tiles
from undivided.backends.triton.variants import Variant
def compile(source, *_):
    source.hash()
    print([function.cache_key for function, _ in signatures.KERNELS.values()])
    sys.exit()
triton.compile = compile
variant = Variant((8, 0), torch.float16, 64, 64)
compiler.build(tiles.forward(variant, 16) if sys.argv[1] == "forward" else tiles.backward(variant, "")[0])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    keys = {subprocess.check_output([sys.executable, "-c", code, x], env=environment) for x in ("forward", "backward")}
    assert len(keys) == 1


def test_a_cache_that_cannot_be_written_costs_only_a_compile(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNDIVIDED_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "theirs"))
    monkeypatch.setattr(compiler, "_started", {})
    config = config_of("sm_80", "^make_bits", Features(mask=True))
    compiler.compile_soon([config])
    compiler.build(config)
    assert len(list(tmp_path.glob("theirs/*/make_bits.cubin"))) == 1
