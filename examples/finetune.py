"""Fine-tune distilgpt2 on Python's documentation: under FSDP2 with torchrun, else in one process.

torchrun --standalone --nproc-per-node 2 examples/finetune.py --until 4 --save ckpt/4
python examples/finetune.py --resume ckpt/4 --until 8
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import statetree as st
from statetree.bridges.pytorch.versions import enable_fsdp2_on_cpu

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 6, 48  # the batch of all ranks together, so that every rank count trains alike


def model_and_tokens(pretrained: bool) -> tuple[GPT2LMHeadModel, list[int]]:
    text = "\n".join(topics[name] for name in sorted(topics))
    if pretrained:
        tokens = AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False)
        return GPT2LMHeadModel.from_pretrained(MODEL), tokens
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(n_layer=6)), list(text.encode())


def main(options: argparse.Namespace) -> None:
    model, tokens = model_and_tokens(not options.random)
    model.eval()  # no dropout, whose masks would depend on the rank count
    batches = torch.tensor(tokens).unfold(0, BATCH * LENGTH, BATCH * LENGTH).view(-1, BATCH, LENGTH)
    rank, ranks = 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        enable_fsdp2_on_cpu()  # only torch 2.6 and 2.7 need this, and only without a GPU
        mesh = init_device_mesh("cpu", (ranks,))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=6)

    state = {"model": model, "optim": optimizer, "sched": scheduler, "step": 0}
    if options.resume:
        st.restore(state, options.resume)

    while state["step"] < options.until:
        batch = batches[state["step"] % len(batches)].chunk(ranks)[rank]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] += 1
        mean = loss.detach() / ranks
        if ranks > 1:
            dist.all_reduce(mean)
        if rank == 0:
            print(f"step {state['step']} loss {mean.item():.6f}", flush=True)

    if options.save:
        st.save(state, options.save)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--until", type=int, default=12, help="the step to stop at")
    parser.add_argument("--resume", help="a checkpoint to start from")
    parser.add_argument("--save", help="where to save at the end")
    parser.add_argument("--random", action="store_true", help="random weights, and no download")
    main(parser.parse_args())
