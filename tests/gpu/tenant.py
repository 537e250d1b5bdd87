"""A process on the first GPU, through the CUDA driver alone: tenant.py GIB idle|busy [COMMAND ...]

It stays until its command ends. With none, it prints the GPU's bytes as CUDA counts them, and must be killed.
"""

import ctypes
import subprocess
import sys
import time


def main(gib, work, *command):
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if status := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {status}")

    context, memory = ctypes.c_void_p(), ctypes.c_uint64()
    free, total, size = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_size_t(int(gib) * 2**30)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    child = subprocess.Popen(command) if command else None
    if child is None:
        print(total.value, flush=True)
    while child is None or child.poll() is None:
        if work == "busy":
            for value in range(20):
                call("cuMemsetD32_v2", memory, value, ctypes.c_size_t(size.value // 4))
            call("cuCtxSynchronize")
        else:
            time.sleep(0.05)
    sys.exit(child.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
