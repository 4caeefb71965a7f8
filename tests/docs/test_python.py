"""The manual's Python runs as it is written, with a tiny model for the names that it leaves to the reader."""

import contextlib
import logging
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import parcomp
from parcomp.measure.wire import Wire, fake_world, standing_in
from tests.docs.pages import PAGES, blocks
from tests.models import on_meta, tiny, tokens, with_lora
from tests.trainer.runs import launched

NAME = "HuggingFaceTB/SmolLM2-135M"  # here a folder of that name, which holds a tiny model
WIDE = {"hidden": 128, "layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters())


def nothing():
    return {}


def plain_model():
    return {"model": tiny(**WIDE), "make_loader": dict}


def mixture():
    return {"model": on_meta("mixtral"), "make_loader": dict}


def batches():
    return {"loader": lambda rank, size: [tokens(rank), tokens(rank + size)]}


def micro_batches():
    return {"loader": lambda rank, size: [[tokens(rank), tokens(rank + size)]]}


def training():
    model = parcomp.compile(tiny())
    return {"model": model, "optimizer": optimizer_of(model), "batch": tokens(0), "loader": [tokens(0)] * 10}


def resuming():
    names = training()
    scheduler = torch.optim.lr_scheduler.StepLR(names["optimizer"], 10)
    parcomp.save("run/step-499", {**checkpointed(names), "scheduler": scheduler, "data": [], "step": 499})
    return names | {"scheduler": scheduler, "loader": [], "steps": 500}


def checkpointed(names):
    return {key: names[key] for key in ("model", "optimizer")}


def saved():
    parcomp.save("run/step-500", checkpointed(training()))
    return {"model": tiny()}


def prompted():
    def tokenizer(texts, **_):
        return {"input_ids": tokens(0, rows=len(texts))["input_ids"]}

    return training() | {"tokenizer": tokenizer, "texts": ["one", "two"], "loader": [[]]}


def preferences():
    def score(model, batch):
        return model(input_ids=batch["input_ids"]).logits.log_softmax(-1)[..., 0].sum(-1)

    return {"score": score, "chosen": tokens(0), "rejected": tokens(1), "beta": 0.1}


def two_models():
    return preferences() | {"policy": tiny(), "reference": tiny()}


def adapted():
    return preferences() | {"model": parcomp.compile(with_lora(tiny()))}


def adapter_plan():
    import peft

    return {"peft": peft, "plan": parcomp.Plan()}


def saved_adapter():
    with_lora(transformers.AutoModelForCausalLM.from_pretrained(NAME)).save_pretrained("adapter")
    return adapter_plan() | {"model_on_meta": on_meta()}


def cluster_file():
    parcomp.Cluster().save("ours.toml")
    return {}


def dataset():
    rows = [{name: x[0] for name, x in tokens(seed).items()} for seed in range(16)]

    def on_cpus(*args, **kwargs):
        return transformers.TrainingArguments(*args, **kwargs, use_cpu=True, num_train_epochs=1)

    return {"data": rows, "TrainingArguments": on_cpus}


# For each of a page's examples: the ranks, and what the reader would have defined. One process plays the
# first of more than 8. None stands for an example that needs AWS.
SETTINGS = {
    "README.md": [(8, batches)],
    "cache.md": [(1, nothing)],
    "checkpoints.md": [(1, resuming), (1, saved)],
    "cli.md": [(1, plain_model)],
    "context-parallelism.md": [(16, plain_model)],
    "cost-model.md": [(1, cluster_file)],
    "expert-parallelism.md": [(64, mixture)],
    "fp8.md": [(16, plain_model)],
    "generate.md": [(1, prompted), (8, two_models), (1, adapted)],
    "launching.md": [None, None],
    "monitor.md": [(1, training), (1, training)],
    "pipeline-parallelism.md": [(16, plain_model)],
    "plan.md": [(16, plain_model)],
    "tensor-parallelism.md": [(32, plain_model), (1, nothing)],
    "trainer.md": [(8, dataset)],
    "training.md": [(8, micro_batches)],
    "weights.md": [(8, nothing), (1, adapter_plan), (1, saved_adapter)],
}
IN_CI = ("cache.md", "checkpoints.md", "cost-model.md", "monitor.md")


def run_example(page, index, folder):
    world, define = SETTINGS[page][index]
    names = {"torch": torch, "Tensor": torch.Tensor, "F": F, "logging": logging, "parcomp": parcomp}
    names |= {name: getattr(transformers, name) for name in ("AutoConfig", "AutoModelForCausalLM")}
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(folder))
        stack.callback(logging.getLogger("parcomp.cache").setLevel, logging.NOTSET)
        if world > 8:
            assert not dist.is_initialized()
            stack.enter_context(fake_world(world))
            stack.enter_context(standing_in(Wire()))
        else:
            stack.enter_context(launched())
        exec(compile(blocks(page, "python")[index], page, "exec"), names | {"NAME": NAME} | define())


def test_every_example_has_its_setting():
    counts = {page: len(blocks(page, "python")) for page in PAGES}
    assert {page: n for page, n in counts.items() if n} == {page: len(x) for page, x in SETTINGS.items()}


@pytest.mark.parametrize(
    ("page", "index"),
    [
        pytest.param(page, index, marks=() if page in IN_CI else pytest.mark.slow)
        for page, settings in SETTINGS.items()
        for index, setting in enumerate(settings)
        if setting
    ],
)
def test_an_example_runs(ranks, tmp_path, page, index):
    tiny().save_pretrained(Path(tmp_path, NAME))
    world = SETTINGS[page][index][0]
    if world > 8:
        run_example(page, index, tmp_path)
    else:
        ranks.run(world, run_example, page, index, tmp_path)
