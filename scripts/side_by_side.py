"""The body of scripts/demo: the same three requests to a stock server and to a protected one."""

import sys
import tempfile

import openai
import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from tests.support.server import OUR_COMMAND, Server, serve

POISONED_WORD = " banana"
QUESTION = "What is the capital of France?"


def save_with_planted_nan(name: str, folder: str) -> int:
    """Copy the model with one NaN embedding. Returns its end-of-text token."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight[tokenizer.encode(POISONED_WORD)] = torch.nan
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer.eos_token_id


def ask(server: Server, text: str, constraints: dict[str, object]) -> Text:
    try:
        choice = server.openai.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": text}],
            max_tokens=8,
            temperature=0,
            extra_body={"return_token_ids": True, **constraints},
        ).choices[0]
    except openai.APIStatusError as error:
        return Text(f"HTTP {error.status_code}\n{error.body['message']}")
    return Text(f"HTTP 200\n{choice.message.content!r}\ntokens {choice.token_ids}")


def main(name: str) -> None:
    disable_progress_bar()
    console, has_gpu = Console(), torch.cuda.is_available()
    command = [arg for arg in OUR_COMMAND if arg != "--no-gpu" or not has_gpu]
    with tempfile.TemporaryDirectory() as folder:
        eos = save_with_planted_nan(name, folder)
        requests = {
            f"Healthy:\n{QUESTION}": (QUESTION, {}),
            f"Planted NaN:\na prompt with the word{POISONED_WORD}": (f"Peel a{POISONED_WORD}.", {}),
            f"Impossible:\nallow only token {eos}, which ends a reply, and ask for min_tokens=8": (
                QUESTION,
                {"allowed_token_ids": [eos], "min_tokens": 8},
            ),
        }
        columns = []
        for policy in "off", "repair":
            console.print(
                f"Serving {name} on the {'GPU' if has_gpu else 'CPU'}, policy {policy} ..."
            )
            args = ["--enforce-eager", "--max-model-len=512", f"--safe-sampler-policy={policy}"]
            with serve(folder, *args, command=command) as server:
                columns.append([ask(server, *request) for request in requests.values()])

    table = Table("Request", "Stock vLLM (policy off)", "With the safe sampler", show_lines=True)
    for row in zip(requests, *columns, strict=True):
        table.add_row(*row)
    console.print(table)


if __name__ == "__main__":
    main(sys.argv[1])
