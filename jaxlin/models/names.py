"""From the names that trainers, Hugging Face ports and fla give parameters to the official ones."""

import re
from collections.abc import Iterator

from jaxlin.layers import rwkv7
from jaxlin.models.pth import Tensor

PREFIXES = re.compile(r"^(_forward_module\.|_orig_mod\.|module\.|rwkv7\.)+")
FLA = {
    r"^model\.embeddings\.": "emb.",
    r"^model\.norm\.": "ln_out.",
    r"^lm_head\.": "head.",
    r"^model\.layers\.": "blocks.",
    r"\.pre_norm\.": ".ln0.",
    r"\.attn_norm\.": ".ln1.",
    r"\.ffn_norm\.": ".ln2.",
    r"\.attn\.": ".att.",
    r"\.r_proj\.": ".receptance.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.o_proj\.": ".output.",
    r"\.g_norm\.": ".ln_x.",
    r"_lora\.lora\.0\.weight$": "1",
    r"_lora\.lora\.2\.weight$": "2",
    r"_lora\.lora\.2\.bias$": "0",
}
FLA_TRANSPOSED = re.compile(r"_lora\.lora\.\d\.weight$")
UNUSED = {f"blocks.0.{name}" for name in rwkv7.VALUE_RESIDUAL}


def official(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, tensor in (pair for each in tensors.items() for pair in _renamed(*each)):
        if found.setdefault(name, tensor) is not tensor:
            raise ValueError(f"it holds {name} under two names")
    return {name: tensor for name, tensor in found.items() if name not in UNUSED}


def _renamed(name: str, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    name, transposed = PREFIXES.sub("", name), FLA_TRANSPOSED.search(name)
    if name.startswith(("model.", "lm_head.")):
        for pattern, replacement in FLA.items():
            name = re.sub(pattern, replacement, name)
    if name.endswith(".att.x_x") and x.shape[:1] == (len(rwkv7.MIXES),):  # fla once stacked the six mixes
        for row, mix in enumerate(rwkv7.MIXES):
            yield name.replace("att.x_x", mix), Tensor(x.shape[1:], lambda row=row: x.read()[row])  # type: ignore[misc]
    else:
        yield name, Tensor(x.shape[::-1], lambda: x.read().T) if transposed else x
