"""Fine-tunes distilgpt2 on this project's docs with sharded ost.AdamW, and resumes at another size.

torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py run --steps 2
torchrun --standalone --nproc-per-node 3 examples/finetune_distilgpt2.py run --steps 4
optstate convert "$(optstate latest run)" weights --to hf
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import optstate.torch as ost

GLOBAL_BATCH, CONTEXT = 6, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")

    text = "".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
    model = torch.nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained(arguments.model).train())
    optimizer = ost.AdamW(model.parameters(), lr=5e-5, max_grad_norm=1.0, shard=True)
    state = {"model": model, "optimizer": optimizer}

    with ost.CheckpointManager(arguments.folder, keep=2) as manager:
        done = manager.resume(state)
        for step in range(done + 1, arguments.steps + 1):
            generator = torch.Generator().manual_seed(step)
            starts = torch.randint(len(tokens) - CONTEXT, (GLOBAL_BATCH, 1), generator=generator)
            rows = tokens[starts.chunk(dist.get_world_size())[dist.get_rank()] + torch.arange(CONTEXT)]
            optimizer.zero_grad()
            loss = model(rows, labels=rows).loss
            loss.backward()
            optimizer.step()
            if dist.get_rank() == 0:
                print(f"step {step} on {dist.get_world_size()} ranks: loss {loss.item():.3f}", flush=True)
        if done < arguments.steps:
            manager.save(state, arguments.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
