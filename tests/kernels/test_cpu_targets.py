"""The CPU kernels as other processors get them. Each case compiles them anew, so CI runs these apart from the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tokenport_server.kernels.cpu import compiler

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not compiler.X86, reason="an Arm machine runs its own kernels")]

TESTS = [str(Path(__file__).with_name(name)) for name in ("test_cpu_decoder.py", "test_cpu_sampling.py")]
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}

RUN_TESTS = f"assert pytest.main(['-q', *{TESTS}]) == 0"
PRINT_ASSEMBLY = """
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
from tokenport_server.kernels.cpu import codes, decoder, sampling, strips
sources = [kernel.inspect_llvm(kernel.signatures[0]) for kernel in (decoder.run_halves, sampling._draw_rows)]
for source in sources + [kernel.compiled.inspect_llvm() for kernel in (strips.multiply, codes.multiply_codes)]:
    module = llvm.parse_assembly(source)
    machine = llvm.Target.from_triple({triple!r}).create_target_machine(cpu={cpu!r})
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    print(machine.emit_assembly(module))
"""


def run_with(tmp_path, *lines):
    imports = "import pytest, llvmlite.binding as llvm; from tokenport_server.kernels.cpu import compiler"
    environment = os.environ | AVX2 | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", "\n".join([imports, *lines])], env=environment, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-3000:]
    return done.stdout.decode()


def test_avx2_kernels_run(tmp_path):
    run_with(tmp_path, "assert (compiler.LANES, compiler.REGISTERS) == (8, 16)", RUN_TESTS)


def test_avx512_kernels_run_split_over_avx2_and_compile(tmp_path):
    target = PRINT_ASSEMBLY.format(triple="x86_64-unknown-linux-gnu", cpu="skylake-avx512")
    assembly = run_with(
        tmp_path, "compiler.LANES, compiler.REGISTERS, compiler.PAIR_PRODUCT = 16, 32, None", RUN_TESTS, target
    )
    assert "vfmadd231ps\t%zmm" in assembly


def test_arm_kernels_compile(tmp_path):
    target = PRINT_ASSEMBLY.format(triple="aarch64-unknown-linux-gnu", cpu="generic")
    assembly = run_with(tmp_path, "compiler.X86, compiler.PAIR_PRODUCT = False, None", RUN_TESTS, target)
    assert "fmla\tv" in assembly
    assert "fcvtl" in assembly
