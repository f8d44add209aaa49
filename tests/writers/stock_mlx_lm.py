"""Run MLX folders in stock mlx-lm, where effort cannot be imported.

    python stock_mlx_lm.py TOKENS.npy FOLDER ...

Beside each folder it writes `stock.npz`, or `stock.txt` with what went wrong.
"""

import sys
import traceback
from pathlib import Path

sys.modules["effort"] = None
sys.modules["torch"] = None  # which mlx-lm's users lack, and which is slow to import

import mlx.core as mx  # noqa: E402
import mlx_lm  # noqa: E402
import numpy as np  # noqa: E402
from mlx_lm.models.cache import make_prompt_cache  # noqa: E402
from mlx_lm.models.switch_layers import SwitchLinear  # noqa: E402


def run(folder, tokens):
    model, tokenizer = mlx_lm.load(str(folder))
    if any(type(module) is SwitchLinear for module in model.modules()):
        model.set_dtype(mx.float32)  # on a CPU, MLX has dense experts in no other type
    native = model(tokens[:, :3], cache=make_prompt_cache(model)).astype(mx.float32)
    mx.eval(native)
    model.set_dtype(mx.float32)  # so that rounding hides no fault
    chat = [{"role": "user", "content": "The fox"}]
    return {
        "native": native,
        "logits": model(tokens, cache=make_prompt_cache(model)),
        "text": tokenizer.encode("The quick fox"),
        "chat": tokenizer.apply_chat_template(chat) if tokenizer.chat_template else [],
        "stops": sorted(filter(None, tokenizer.eos_token_ids)),
    }


for folder in map(Path, sys.argv[2:]):
    try:
        np.savez(folder.with_name("stock.npz"), **run(folder, mx.array(np.load(sys.argv[1]))))
    except Exception:
        folder.with_name("stock.txt").write_text(traceback.format_exc())
