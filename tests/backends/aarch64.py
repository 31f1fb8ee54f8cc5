"""Running the CPU kernels as aarch64 code, under qemu-user.

Each launch copies the tensors and tables into one file, which a tiny program maps and hands to the kernel.
"""

import ctypes
import functools
import shutil
import subprocess
import weakref

import numpy as np
import torch
from llvmlite import binding
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optim_hparams.backends.cpu import jit, ledger_passes, passes
from optim_hparams.backends.cpu.request import PassRequest
from optim_hparams.compiler.program import Pass

QEMU, LINKER = shutil.which("qemu-aarch64"), shutil.which("aarch64-linux-gnu-ld")
_BASE, _ROOM = 2**30, 2**28  # where the file is mapped, and how large it may be

_SYSTEM_CALL = ".globl system_call\nsystem_call: mov x8, x6; svc 0; ret\n"  # its number comes last
_PROGRAM = """
declare i64 @system_call(i64, i64, i64, i64, i64, i64, i64)
define i32 @leave_modes(ptr %modes) {{ ret i32 0 }}
define void @_start() {{
  %mapped = call i64 @system_call(i64 {base}, i64 {room}, i64 3, i64 17, i64 0, i64 0, i64 222)  ; mmap of stdin
  {stores}
  %request = inttoptr i64 %mapped to ptr
  call void @kernel(ptr %request)
  %never = call i64 @system_call(i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 93)  ; exit
  unreachable
}}
"""


def machine_for(triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2, reloc="static", codemodel="small")


def source_of(kernel):
    return passes.source(kernel, 8) if isinstance(kernel, Pass) else ledger_passes.source(kernel)


class Aarch64(TorchDispatchMode):
    """It notes the memory of every tensor that is made inside it."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._storages, self.launches = folder, weakref.WeakSet(), 0
        self._system_call = folder / "system_call.o"
        subprocess.run(
            [LINKER.removesuffix("ld") + "as", "-o", self._system_call], input=_SYSTEM_CALL.encode(), check=True
        )

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self._storages.update(leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result

    def compile(self, kernel):
        """The link fails if the kernel calls any library."""
        places = [PassRequest._fields.index(name) for name in ("get_modes", "set_modes")] * isinstance(kernel, Pass)
        stores = "\n".join(f"store ptr @leave_modes, ptr inttoptr (i64 {_BASE + 8 * n} to ptr)" for n in places)
        start = _PROGRAM.format(base=_BASE, room=_ROOM, stores=stores)
        machine = machine_for("aarch64-linux-gnu", "neoverse-n1")
        program = self._folder / f"kernel{id(kernel)}"
        program.with_suffix(".o").write_bytes(machine.emit_object(jit.optimised(source_of(kernel) + start, machine)))
        subprocess.run([LINKER, "-o", program, program.with_suffix(".o"), self._system_call], check=True)
        return functools.partial(self._launch, program)

    def _launch(self, program, request):
        tables = [np.frombuffer(request, np.int64), *request.arrays]
        spans = [(table.ctypes.data, table.nbytes) for table in tables]
        spans += [(storage.data_ptr(), storage.nbytes()) for storage in self._storages]
        offsets = np.cumsum([0, *((size + 127) // 64 * 64 for _, size in spans)])
        image = np.zeros(offsets[-1], np.uint8)
        for (start, size), offset in zip(spans, offsets):
            ctypes.memmove(image.ctypes.data + int(offset), start, size)
        for table, offset in zip(tables, offsets):
            if table.dtype == np.int64:  # it may hold addresses
                words = image[offset : offset + table.nbytes].view(np.int64)
                for (start, size), moved in zip(spans, offsets):
                    words[(start <= words) & (words < start + size)] += _BASE + moved - start

        image.tofile(file := self._folder / "memory")
        with open(file, "r+b") as stream:
            subprocess.run([QEMU, "-cpu", "neoverse-n1", program], stdin=stream, check=True, timeout=60)
        after, self.launches = np.fromfile(file, np.uint8), self.launches + 1
        for (start, size), offset in list(zip(spans, offsets))[1:]:
            if not np.array_equal(after[offset : offset + size], image[offset : offset + size]):
                ctypes.memmove(start, after.ctypes.data + int(offset), size)
