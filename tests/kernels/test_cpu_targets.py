"""The CPU kernels as other processors get them. Each case compiles them anew, so CI runs these apart from the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tokenport_server.kernels.cpu import compiler

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not compiler.X86, reason="an Arm machine runs its own kernels")]

_FILES = (
    "decoder/test_cpu.py",
    "kernels/test_cpu_layouts.py",
    "kernels/test_cpu_sampling.py",
    "decoder/test_cpu_attention.py",
)
TESTS = [str(Path(__file__).parents[1] / name) for name in _FILES]
AVX2 = "+avx2,+fma,+f16c"
NATIVE = "the other tests run these kernels on this processor"

RUN_TESTS = f"assert pytest.main(['-q', *{TESTS}]) == 0"
RUN_LAYOUTS = f"assert pytest.main(['-q', {TESTS[1]!r}]) == 0"
# The modules that `sources` holds, for another processor.
PRINT_ASSEMBLY = """
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
for source in sources:
    module = llvm.parse_assembly(source)
    machine = llvm.Target.from_triple({triple!r}).create_target_machine(cpu={cpu!r})
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    print(machine.emit_assembly(module))
"""
ALL_COMPILED = """
from numba.core.ccallback import CFunc
from tokenport_server.kernels.cpu import program, sampling
sources = [kernel.inspect_llvm(kernel.signatures[0]) for kernel in (program.run, sampling._draw_rows)]
sources += [each.inspect_llvm() for each in gc.get_objects() if type(each) is CFunc]
"""
# This machine could not load them, so they are only written out.
PRODUCTS_OF_CODES = """
from llvmlite import ir
from tokenport_server.kernels.cpu import code_kernels, codes, vectors
sources = []
for layout in (codes.Codes(8, 32), codes.Codes(4, 32, step_bits=6, table=tuple(range(-120, 120, 15)))):
    parameters = [*4 * [vectors.I64], vectors.F32.as_pointer(), vectors.I64]
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "multiply")
    builder = ir.IRBuilder(function.append_basic_block())
    code_kernels._emit_multiply(layout, builder, *function.args)
    builder.ret_void()
    sources.append(str(function.module))
"""
ARM = PRINT_ASSEMBLY.format(triple="aarch64-unknown-linux-gnu", cpu="neoverse-n1")


def run_with(tmp_path, *lines, features=AVX2):
    imports = "import gc, pytest, llvmlite.binding as llvm; from tokenport_server.kernels.cpu import compiler"
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", "\n".join([imports, *lines])]
    done = subprocess.run(command, env=os.environ | target, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-3000:]
    return done.stdout.decode()


@pytest.mark.skipif(compiler.X86 and compiler.BYTE_PRODUCT == "maddubs" and compiler.LANES == 8, reason=NATIVE)
def test_avx2_kernels_run(tmp_path):
    run_with(tmp_path, "assert (compiler.LANES, compiler.BYTE_PRODUCT) == (8, 'maddubs')", RUN_TESTS)


@pytest.mark.parametrize(
    ("more", "form"), [("avxvnni", (8, "vnni")), ("avx512f avx512bw avx512dq avx512vl", (16, "maddubs"))]
)
def test_the_other_byte_products_of_x86_run(tmp_path, more, form):
    if not set(more.split()) <= compiler.FEATURES:
        pytest.skip(f"this processor lacks {more}")
    features = ",+".join([AVX2, *more.split()])
    run_with(tmp_path, f"assert (compiler.LANES, compiler.BYTE_PRODUCT) == {form}", RUN_LAYOUTS, features=features)


@pytest.mark.skipif(compiler.LANES == 16, reason=NATIVE)
def test_avx512_kernels_run_split_over_avx2_and_compile(tmp_path):
    target = PRINT_ASSEMBLY.format(triple="x86_64-unknown-linux-gnu", cpu="skylake-avx512")
    generic = "compiler.LANES, compiler.REGISTERS, compiler.PAIR_PRODUCT, compiler.BYTE_PRODUCT = 16, 32, None, None"
    assert "vfmadd231ps\t%zmm" in run_with(tmp_path, generic, RUN_TESTS, ALL_COMPILED, target)


def test_arm_kernels_compile(tmp_path):
    generic = "compiler.X86, compiler.PAIR_PRODUCT, compiler.BYTE_PRODUCT = False, None, None"
    assembly = run_with(tmp_path, generic, RUN_TESTS, ALL_COMPILED, ARM)
    assert "fmla\tv" in assembly
    assert "fcvtl" in assembly
    assert "smlal2\tv" in assembly


def test_arm_multiplies_bytes_with_sdot(tmp_path):
    assembly = run_with(tmp_path, "compiler.X86, compiler.BYTE_PRODUCT = False, 'sdot'", PRODUCTS_OF_CODES, ARM)
    assert "sdot\tv" in assembly
    assert "tbl\tv" in assembly
