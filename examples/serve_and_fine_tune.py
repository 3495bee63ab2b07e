"""Goes from a name on the hub to a quantized model that answers, is fine-tuned with LoRA, merged, saved and loaded.

    python examples/serve_and_fine_tune.py [MODEL] [--quantize SCHEME] [--steps N] [--folder FOLDER]

MODEL is a chat model: a name on huggingface.co, or a folder. It runs on the GPU if there is one, and takes under a
minute on a CPU. The adapter teaches it three facts that it cannot know.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments

import matmill

FACTS = {
    "What is matmill?": "It is a library that multiplies matrices.",
    "Which weights does matmill take?": "It takes weights of 4, 8 and 16 bits.",
    "Where does matmill run?": "It runs on GPUs and on the CPU.",
}
QUESTION = next(iter(FACTS))


def prompt_for(tokenizer: Any, question: str) -> Any:
    chat = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def show(title: str, model: Any, tokenizer: Any) -> str:
    prompt = prompt_for(tokenizer, QUESTION).to(model.device)
    tokens = model.generate(
        input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16, do_sample=False
    )
    answer: str = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
    print(f"{title}: {QUESTION} {answer}", flush=True)
    return answer


def example_of(tokenizer: Any, question: str, answer: str) -> dict[str, list[int]]:
    """Only the answer counts towards the loss."""
    prompt, reply = prompt_for(tokenizer, question)[0].tolist(), tokenizer(answer + tokenizer.eos_token).input_ids
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def fine_tuned(base: Any, tokenizer: Any, steps: int, folder: Path) -> Any:
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=32)
    )
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        learning_rate=1e-3,
        per_device_train_batch_size=1,
        gradient_checkpointing=True,
        dataloader_pin_memory=False,
        save_strategy="no",
    )
    Trainer(model, arguments, train_dataset=[example_of(tokenizer, *each) for each in FACTS.items()]).train()
    return model.eval()


def main(scratch: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="MODEL")
    parser.add_argument("--quantize", default="nf4", metavar="SCHEME", help="as for matmill.nn.convert")
    parser.add_argument("--steps", type=int, default=18, metavar="N", help="of training")
    parser.add_argument("--folder", type=Path, default=Path(scratch), help="keeps the adapter and the merged model")
    arguments = parser.parse_args()
    folder, device = arguments.folder, "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    settings: Any = {"skip": "lm_head", "device_map": device, "dtype": "auto" if device == "cuda" else torch.float32}
    model = matmill.nn.from_pretrained(arguments.model, quantize=arguments.quantize, **settings)
    print(matmill.nn.report(model))
    show("Quantized", model, tokenizer)

    model = fine_tuned(model, tokenizer, arguments.steps, folder / "adapter")
    model.save_pretrained(folder / "adapter")
    show("With the adapter", model, tokenizer)

    # Merged into 4 bits, so small a change would be rounded away. So it goes into the dequantized weights.
    model = matmill.nn.revert(model).merge_and_unload()
    matmill.nn.convert(model, quantize="int8-weights", skip="lm_head")
    merged = show("Merged", model, tokenizer)
    model.save_pretrained(folder / "merged")
    tokenizer.save_pretrained(folder / "merged")
    model = matmill.nn.from_pretrained(folder / "merged", **settings)
    if show("Loaded again", model, tokenizer) != merged:
        sys.exit("The loaded model gives another answer than the saved one.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
