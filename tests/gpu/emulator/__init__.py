"""An emulator of the PTX that Triton compiles. `python -m tests.gpu.emulator` runs the kernels in it, beside the CPU's.

These raise `Fault`:
- an access that is not aligned to its whole width, or that leaves the device's memory or the block's shared memory;
- a race: two blocks, or two warps with no barrier between, touch a byte and one changes it;
- a barrier or a warp's collective instruction that not all threads reach.
An instruction or a modifier that it does not know raises `Unknown`, even if no thread reaches it.

Arithmetic is IEEE's to the bit, with `.ftz`, and with the GPU's NaN. Registers and shared memory start as garbage, and
`cp.async` leaves garbage until it is waited for. It knows the fp16 products of sm_80 and sm_90, but not sm_100's.

It is no GPU. It leaves out ptxas and the hardware, time, streams, races within a warp, proxy fences, and the order of a
tensor core's sums. Approximate instructions, and those that ptxas may fuse, are taken as exact.
"""
