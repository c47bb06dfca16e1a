"""How near a pretrained model's logits come to those in float32, under our back end and eagerly.

    python benchmarks/model_accuracy.py [--model NAME_OR_FOLDER] [--arch CHIP] [--new-tokens N]

Both sides run in bf16, with all the model's layers. Without a GPU our side is emulated, which takes
some minutes. The error is the mean over the tokens of the logits' relative distance.
"""

import argparse
import copy

import torch
import transformers

from rocroller.torch.compiler import backend

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PROMPT = (
    "The lighthouse keeper kept a notebook of the ships that passed. Each evening he wrote down "
    "their names, the direction of the wind and the height of the tide, and each morning he read "
    "the page again over his coffee. After thirty years the notebooks filled a whole shelf, and"
)


def error(found, exact):
    return ((found.double() - exact).norm(dim=-1) / exact.double().norm(dim=-1)).mean().item()


def compare(name, arch, new_tokens):
    device = "cpu" if arch or not torch.cuda.is_available() else "cuda"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(PROMPT, return_tensors="pt").to(device)
    exact = copy.deepcopy(model).float()(**inputs).logits
    errors, texts = {}, {}
    for side in ("eager", "rocroller"):
        errors[side] = error(model(**inputs).logits, exact)
        made = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        texts[side] = tokenizer.decode(made[0, inputs.input_ids.shape[1] :])
        model.compile(backend=backend, options={"arch": arch} if arch else None)
    print(f"{name}, {'measured' if device == 'cuda' else 'emulated'}")
    for side in errors:
        print(f"  {side:<10} error {errors[side]:.4f}, goes on with {texts[side]!r}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", action="append")
    parser.add_argument("--arch", help="the chip to emulate")
    parser.add_argument("--new-tokens", type=int, default=4)
    options = parser.parse_args()
    with torch.no_grad():
        for name in options.model or MODELS:
            torch.compiler.reset()
            compare(name, options.arch, options.new_tokens)


if __name__ == "__main__":
    main()
