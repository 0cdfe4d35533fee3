"""Stream text from an RWKV7 or RWKV6 checkpoint with the World vocabulary. Needs the extra `generate`."""

import argparse
import ast
import codecs
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxlin import models

END_OF_TEXT = 0
STEPS_A_CALL = 8


def fetched(name: str) -> Path:
    """A path as it is, or from Hugging Face `owner/repository/file` or the safetensors of `owner/repository`."""
    path = Path(name).expanduser()
    if path.exists() or name.startswith((".", "/", "~")) or len(path.parts) < 2 + (path.suffix == ".pth"):
        return path
    import huggingface_hub

    repository, file = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    if file:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    return Path(huggingface_hub.snapshot_download(repository, allow_patterns="*.safetensors*"))


def stream(
    parameters: dict[str, jax.Array], prompt: str, steps: int, seed: int, temperature: float, top_p: float
) -> Iterator[str]:
    from pyrwkv_tokenizer import RWKVTokenizer

    tokenizer = RWKVTokenizer()
    # The tokenizer's own decoding fails where a token ends within a character, so take the bytes from its table.
    lines = Path(tokenizer.vocab_filepath).read_text("utf-8").removesuffix("\n").split("\n")
    table = {int(line.partition(" ")[0]): line[line.index(" ") + 1 : line.rindex(" ")] for line in lines}
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    prompts: list[int] | None = [END_OF_TEXT, *tokenizer.encode(prompt)]
    state = None
    for done in range(0, steps, STEPS_A_CALL):
        key = jax.random.fold_in(jax.random.key(seed), done)
        tokens, state = models.generate(
            parameters,
            prompts,
            STEPS_A_CALL,
            key=key,
            temperature=temperature,
            top_p=top_p,
            stop=END_OF_TEXT,
            state=state,
        )
        prompts = None
        for token in tokens.tolist()[: steps - done]:
            if token == END_OF_TEXT:
                return
            piece = ast.literal_eval(table.get(token, "''"))
            yield decoder.decode(piece.encode() if isinstance(piece, str) else piece)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a file, a folder, or on Hugging Face owner/repository or owner/repository/file")
    parser.add_argument("prompt")
    parser.add_argument("--state", help="a tuned state or LoRA pairs, named as the model is")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-p", type=float, default=0.5)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    try:
        model = models.load(fetched(given.model), dtype="bfloat16")
        model = models.merge(model | models.load(fetched(given.state))) if given.state else model
        print(given.prompt, end="", flush=True)
        for text in stream(model, given.prompt, given.steps, given.seed, given.temperature, given.top_p):
            print(text, end="", flush=True)
        print()
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
