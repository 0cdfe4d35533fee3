"""Optional: the PyTorch references in `transformers`. `uv run --with torch --with transformers pytest <this file>`."""

import numpy as np
import pytest
from blocks import noise
from harness import assert_close
from test_examples import documented
from test_gated import H, call, run, sample

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", ["torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"])
def test_qwen3_next(name):
    theirs = getattr(pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next"), name)
    arrays = sample("gated deltanet", T=70)
    arrays |= {name: 3 * arrays[name] for name in "qk"}
    got = run(lambda **x: call(**x, normalize=True), arrays)

    x = {name: torch.tensor(y, requires_grad=True) for name, y in arrays.items()}
    options = {"initial_state": x["initial_state"], "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    results = theirs(x["q"], x["k"], x["v"], x["log_w"], x["beta"], **options)
    torch.autograd.backward(results, [torch.tensor(noise(*y.shape)).bfloat16().float() for y in results])
    want = dict(zip(("out", "state"), results, strict=True)) | {f"d{name}": y.grad for name, y in x.items()}
    assert_close(got, {name: y.detach().numpy() for name, y in want.items()}, "float32")


def test_the_porting_pages_mamba_2():
    step = pytest.importorskip("transformers.models.mamba2.modeling_mamba2").mamba2_selective_state_update
    arrays, (A, D) = sample("mamba-2", T=6), -abs(noise(2, H))
    x, dt, B, C, first = arrays["v"], -arrays["log_w"], arrays["k"], arrays["q"], arrays["initial_state"].mT
    out, last = documented("docs/porting.md")["mamba2"](x, dt, A, B, C, D, first)

    state, outs = torch.tensor(first), []
    for t in range(6):  # it takes dt, A and D repeated for each channel
        wide = (np.broadcast_to(y[..., None], (*y.shape, x.shape[-1])) for y in (dt[:, t], A, D))
        dt_t, A_t, D_t, x_t, B_t, C_t = map(torch.tensor, (*wide, x[:, t], B[:, t], C[:, t]))
        outs.append(step(state, x_t, dt_t, A_t[..., None], B_t, C_t, D_t).numpy())
    assert_close({"out": out, "state": last}, {"out": np.stack(outs, 1), "state": state.numpy()}, "float32")
