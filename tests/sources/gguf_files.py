"""Changed copies of GGUF files, written by the gguf package."""

import gguf
from gguf import GGUFValueType


def rewritten(sample, path, keys=None, tensors=None, **options):
    """`keys` gives new values, None dropping one. `tensors` alters a dict of (data, type)."""
    reader, keys = gguf.GGUFReader(sample), dict(keys or {})
    own = {name: f for name, f in reader.fields.items() if not name.startswith("GGUF.")}
    architecture = keys.pop("general.architecture", own.pop("general.architecture").contents())
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, field in own.items():
        if name not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, GGUFValueType.get_type(value))
    found = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    if tensors:
        tensors(found)
    for name, (data, kind) in found.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
