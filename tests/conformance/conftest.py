from tests.metal.conftest import metal_device, rig, runner  # noqa: F401
