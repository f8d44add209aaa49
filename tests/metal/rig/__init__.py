"""Runs the Metal back end's kernels where there is no Metal.

`Rig.metal_kernel` stands in for `mx.fast.metal_kernel`. It hands every call to the real one, takes
the source that MLX generates from it (launch.py), and builds and runs that as C++ (native.py).
strict.py type-checks the same source with Metal's address spaces.
"""

import mlx.core as mx

from tests.metal.rig.launch import capture

REAL_METAL_KERNEL = mx.fast.metal_kernel


class Rig:
    def __init__(self, runner):
        self.runner = runner
        self.launches = []
        self.running = True  # otherwise launches are only recorded, and their outputs are zeros

    def metal_kernel(self, *args, **kwargs):
        kernel = REAL_METAL_KERNEL(*args, **kwargs)

        def call(**arguments):
            launch = capture(kernel, arguments)
            self.launches.append(launch)
            if not self.running:
                return [mx.zeros(shape, dtype) for shape, dtype in launch.outputs]
            return self.runner.run(launch)

        return call
