"""Libraries built on torch.distributed, on tiny models made from a config, and inductor."""

import torch
import torch.distributed as dist
from support.models import WIDTH, common_folder, network


def _llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, attention_dropout=0.1)
    return transformers.LlamaForCausalLM(config)


def _batches():
    torch.manual_seed(1)
    return torch.utils.data.DataLoader(list(torch.randn(32, WIDTH)), batch_size=2, shuffle=True)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network(dropout=0.2)
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), _batches()
    )
    losses = []
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        losses += accelerator.gather(loss.detach()[None]).tolist()
    return accelerator.process_index, accelerator.num_processes, losses


def trainer():
    import transformers

    model = _llama()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (24, 6))]
    quiet = {
        "report_to": [],
        "disable_tqdm": True,
        "logging_steps": 1,
        "use_cpu": True,
        "ddp_backend": "gloo",
    }
    arguments = transformers.TrainingArguments(
        common_folder(), per_device_train_batch_size=2, max_steps=3, learning_rate=0.01, **quiet
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return arguments.process_index, arguments.world_size, losses, model.lm_head.weight.sum().item()


def tensor_parallel_plan():
    import transformers

    folder = common_folder()
    _llama().save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    weight = model.model.layers[0].mlp.up_proj.weight
    local = weight.to_local() if hasattr(weight, "to_local") else weight
    return list(local.shape), local.sum().item(), model(torch.arange(6)[None]).logits[0, -1].tolist()


def fabric():
    import lightning_fabric

    fabric = lightning_fabric.Fabric(accelerator="cpu", devices=4, strategy="ddp")
    fabric.launch()
    model = network(dropout=0.2)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    losses = []
    for batch in fabric.setup_dataloaders(_batches()):
        optimizer.zero_grad()
        fabric.backward(loss := model(batch).square().mean())
        optimizer.step()
        losses.append(fabric.all_reduce(loss).item())
    spoke = lightning_fabric.utilities.rank_zero_only(lambda: True)()
    return fabric.global_rank, fabric.world_size, losses, spoke


def inductor():
    def function(x):
        y = x * 2 + dist.get_rank()
        dist.all_reduce(y)
        return y - dist.get_rank()

    return torch.compile(function, fullgraph=True)(torch.arange(3.0)).tolist()


def patches_that_span_a_collective():
    import contextlib

    from accelerate import init_empty_weights
    from transformers.initialization import no_init_weights

    def layer():
        torch.manual_seed(0)
        made = torch.nn.Linear(2, 2)
        return made.weight.device.type, torch.rand(1).item()  # Initialising draws from the generator.

    with [contextlib.nullcontext, init_empty_weights, no_init_weights][dist.get_rank() % 3]():
        dist.barrier()
        inside = layer()
        dist.barrier()
    dist.barrier()
    return inside, layer()
