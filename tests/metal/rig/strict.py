"""Rejects what Metal's compiler would, through clang's C++ for OpenCL and a reading of the text."""

import re
from functools import cache
from pathlib import Path

import mlx.core as mx

from tests.metal.rig.launch import KernelFault
from tests.metal.rig.native import HERE, clang, execute

MAX_THREADS = 256
MAX_SHARED_BYTES = 32 << 10
MAX_BUFFERS = 31
MLX_INCLUDE = Path(mx.__file__).parent / "include"
ITEM_BYTES = {"char": 1, "int8": 1, "short": 2, "int16": 2, "half": 2, "long": 8, "int64": 8}

LACKED = {
    "double": r"\bdouble\b",
    "a literal of type double": r"(?<![\w.])\d+\.\d*(e[-+]?\d+)?(?![\w.])",
    "long long": r"\blong\s+long\b|\b(0x[\da-fA-F]+|\d+)[uU]?(ll|LL)",
    "goto": r"\bgoto\b",
    "lambdas": r"[=(,]\s*\[[^\]]*\]\s*[({]",
    "derived classes": r"\b(struct|class)\s+\w+\s*:",
    "exceptions, new or delete": r"\b(try|throw|new|delete)\b",
    "the C++ library": r"\bstd::|\b__builtin_|#\s*include",
    "variables named as its keywords": r"\b(kernel|vertex|fragment|ray_data|object_data)\b",
}


def without_comments(text):
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)


@cache
def mlx_preamble(name="mlx/backend/metal/kernels/utils.h"):
    text = without_comments((MLX_INCLUDE / name).read_text())
    return text + "".join(map(mlx_preamble, re.findall(r'#include "(.+)"', text)))


def check_text(launch):
    if not launch.generated.isascii():
        raise KernelFault(f"{launch.name}: the source is not ASCII")
    header, _, parameters, body = launch.parts()
    if "//" in header.rpartition("\n")[2]:
        raise KernelFault(f"{launch.name}: the header's last comment swallows the signature")
    code = without_comments(f"{header}\n{body}")
    for what, pattern in LACKED.items():
        if re.search(pattern, code):
            raise KernelFault(f"{launch.name}: Metal has no {what}")

    defined = re.findall(r"^(?:#define|struct|(?:[\w:]+[ *&]+)+) ?(\w+)", header, re.MULTILINE)
    clashes = set(defined) & set(re.findall(r"\w+", mlx_preamble()))
    macros = re.findall(r"#define (\w+)", mlx_preamble())
    clashes |= set(macros) & set(re.findall(r"\w+", launch.generated))
    if clashes:
        raise KernelFault(f"{launch.name}: MLX's headers have {sorted(clashes)} too")
    # Metal's own headers are not here to search, and `using namespace metal` is in force.
    if bare := [name for name in defined if not name.lower().startswith("ef")]:
        raise KernelFault(f"{launch.name}: {bare} need the prefix that keeps them apart")
    if launch.threadgroup[0] * launch.threadgroup[1] * launch.threadgroup[2] > MAX_THREADS:
        raise KernelFault(f"{launch.name}: more than {MAX_THREADS} threads a group")
    if sum(attribute.startswith("buffer") for _, attribute in parameters) > MAX_BUFFERS:
        raise KernelFault(f"{launch.name}: more than {MAX_BUFFERS} buffers")


def syntax_tree(launch):
    """Type-check the source, and give clang's tree of the header and the kernel."""
    header, constants, parameters, body = launch.parts()
    signature = ", ".join(declaration for declaration, _ in parameters)
    source = (
        f'#include "metal.h"\nvoid rig_start();\n{header}\n__kernel void body({signature}) {{\n'
        f'{constants}\n#line 1 "{launch.name}.metal"\n{body}\n}}\n'
    )
    # With the generic address space on, a bare pointer shows in the tree as `__generic`.
    extensions = "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space"
    command = [*clang(), "-xclcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-Xclang", extensions]
    command += ["-fsyntax-only", "-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"]
    command += [f"-I{HERE}", "-fno-color-diagnostics", "-Xclang", "-ast-dump", "-"]
    tree = execute(command, f"{launch.name} does not type-check", source.encode()).decode()
    return tree.partition("rig_start")[2]


def check_tree(launch, tree):
    # The parameters of a struct's implicit constructors are generic too, and have no name.
    declared = r"-(?:Var|ParmVar|Field|Function)Decl .* (?!used )\w+ '[^']*__generic"
    if bare := re.search(rf"{declared}|-CStyleCastExpr .*__generic", tree):
        raise KernelFault(f"{launch.name}: a pointer or reference has no address space: {bare[0]}")
    for function in re.split(r"-FunctionDecl ", tree)[1:]:
        if re.search(rf"-DeclRefExpr .* Function {function.split()[0]} ", function):
            raise KernelFault(f"{launch.name}: Metal has no recursion")
    total = 0
    for item, count in re.findall(r"-VarDecl .* '__local (\w+) ?\[(\d+)\]'", tree):
        size = next((size for word, size in ITEM_BYTES.items() if word in item), 4)
        total += -(-size * int(count) // 16) * 16
    if total > MAX_SHARED_BYTES:
        raise KernelFault(f"{launch.name}: {total} bytes of threadgroup memory")
    # A kernel that is handed no floats writes bytes which must not depend on the GPU's.
    dtypes = [array.dtype for array in launch.inputs] + [dtype for _, dtype in launch.outputs]
    if mx.float32 not in dtypes and re.search(r"'[^'\n]*\b(float|half)\b", tree):
        raise KernelFault(f"{launch.name}: floating point in a kernel of bit patterns")
    return total


def check(launch):
    """Check the launch with every input `constant`, and with every input `device`, and as it is.

    The result is its bytes of threadgroup memory.
    """
    variants = (launch.with_inputs_of(1), launch.with_inputs_of(8), launch)
    for variant in {each.generated: each for each in variants}.values():
        check_text(variant)
        shared_bytes = check_tree(variant, syntax_tree(variant))
    return shared_bytes
