"""`parcomp.Trainer` logs, learns and predicts what the stock Trainer does in one process."""

import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

import parcomp
from parcomp.trainer.loaders import DealtLoader
from tests import zoo
from tests.models import IGNORED, VOCAB, randomise, tiny, tiny_config, with_lora
from tests.ranks import on_ranks
from tests.trainer.runs import collate, launched, match, ours, texts
from tests.training.watching import from_every_rank


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


def adapted():
    return with_lora(tiny())


def likelihood(prediction):
    """Changes if any row is missing, repeated or out of place."""
    logits, labels = map(torch.tensor, (prediction.predictions, prediction.label_ids))
    each = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").sum(1)
    return {"by_place": float(each @ torch.arange(1.0, len(each) + 1)), "rows": len(each)}


def check_predictions(got, want):
    """Ranks pad to their own longest row, so logits are compared where there is a label."""
    assert np.array_equal(got.label_ids, want.label_ids)
    labelled = want.label_ids != IGNORED
    np.testing.assert_allclose(got.predictions[labelled], want.predictions[labelled], atol=2e-3)
    assert got.metrics["test_loss"] == pytest.approx(want.metrics["test_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("world", "plan", "make"),
    [
        pytest.param(2, {"shard": 2}, tiny, id="shard"),
        pytest.param(4, {"shard": 2, "tp": 2}, tiny, id="shard and tp", marks=pytest.mark.slow),
        pytest.param(4, {"shard": 4, "cp": 2}, tiny, id="shard and cp", marks=pytest.mark.slow),
        pytest.param(3, {"shard": 1}, tiny, id="three replicas", marks=pytest.mark.slow),
        pytest.param(1, {}, tiny, id="one rank", marks=pytest.mark.slow),
        pytest.param(2, {"offload": "optimizer"}, tiny, id="offload", marks=pytest.mark.slow),
        pytest.param(2, {"tp": 2}, adapted, id="LoRA under tp", marks=pytest.mark.slow),
    ],
)
@on_ranks()
def test_matches_with_accumulation_clipping_and_uneven_last_batches(world, plan, make, tmp_path):
    # On two data ranks, an epoch ends with a step of one call, in which one rank has no row.
    got, want, predictions = match(
        make,
        tmp_path,
        plan,
        {"eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding", "warmup_steps": 1},
        train_dataset=texts(10),
        eval_dataset=texts(7, seed=1),
        compute_metrics=likelihood,
        then=lambda trainer: trainer.predict(texts(6, seed=2)),
    )
    assert all(line["grad_norm"] > 0.25 for line in want.state.log_history if "grad_norm" in line)
    assert got.state.total_flos <= want.state.total_flos < 1.3 * got.state.total_flos  # by the padding
    check_predictions(*predictions)


def classifier():
    torch.manual_seed(0)
    config = tiny_config(num_labels=3, pad_token_id=0)
    return randomise(transformers.AutoModelForSequenceClassification.from_config(config))


@pytest.mark.slow
@on_ranks(2)
def test_model_that_ignores_the_count_of_items_gets_the_mean_over_the_global_batch(tmp_path):
    rows = [row | {"labels": torch.tensor(i % 3)} for i, row in enumerate(texts(11))]
    match(classifier, tmp_path, {}, {"eval_strategy": "epoch"}, train_dataset=rows, eval_dataset=rows[:5])


class OwnMean(nn.Module):
    """Shifts its targets, ignores zeros among them, and takes no count of items."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCAB, 16), nn.Linear(16, VOCAB)

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.head(self.embedding(input_ids))
        targets = (input_ids if labels is None else labels.clamp(min=0))[:, 1:]
        return {"loss": F.cross_entropy(logits[:, :-1].transpose(1, 2), targets, ignore_index=0)}


@pytest.mark.slow
@pytest.mark.parametrize("dropped", [None, "labels"])
@on_ranks(2)
def test_mean_of_a_plain_model_is_weighed_by_the_targets_that_it_counts(dropped, tmp_path):
    def collator(rows):
        return {name: x for name, x in collate(rows).items() if name != dropped}

    settings = {"num_train_epochs": 1, "eval_strategy": "epoch"}
    data = {"train_dataset": texts(11), "eval_dataset": texts(5, seed=1)}
    match(OwnMean, tmp_path, {}, settings, data_collator=collator, **data)


@pytest.mark.slow
@on_ranks(2)
def test_encoder_decoder_with_the_seq2seq_trainer_predicts_by_generating(tmp_path):
    class Both(parcomp.Trainer, transformers.Seq2SeqTrainer):
        pass

    class ByRows(transformers.Seq2SeqTrainer):
        """Unlike Trainer, its parent counts a short last batch's loss as a full one's."""

        def evaluation_loop(self, *args, **kwargs):
            self.gather_function = self.accelerator.gather_for_metrics
            return super().evaluation_loop(*args, **kwargs)

    def make():
        torch.manual_seed(0)
        return zoo.t5()

    settings = {"kind": transformers.Seq2SeqTrainingArguments, "predict_with_generate": True}
    *_, (got, want) = match(
        make,
        tmp_path,
        {},
        settings | {"generation_max_length": 6, "num_train_epochs": 1},
        (Both, ByRows),
        train_dataset=texts(11),
        then=lambda trainer: trainer.predict(texts(5, seed=2)),
    )
    assert len(got.predictions) == 5 and np.array_equal(got.predictions, want.predictions)
    assert got.metrics["test_loss"] == pytest.approx(want.metrics["test_loss"], rel=1e-4)


def by_sequence(logits, labels):
    each = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return each.sum(1)


@pytest.mark.slow
@on_ranks(2)
def test_losses_of_the_users_own_match(tmp_path):
    class MeanOfRows:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return by_sequence(model(**inputs).logits, labels).mean()

    def per_token(outputs, labels, num_items_in_batch):
        return by_sequence(outputs.logits, labels).sum() / num_items_in_batch

    kinds = [type("Own", (MeanOfRows, base), {}) for base in (parcomp.Trainer, transformers.Trainer)]
    once = {"num_train_epochs": 1}
    match(tiny, tmp_path, {}, once, kinds, train_dataset=texts(11))
    match(tiny, tmp_path, {}, once, train_dataset=texts(11), compute_loss_func=per_token)
    match(tiny, tmp_path, {}, once | {"label_smoothing_factor": 0.1}, train_dataset=texts(11))


@pytest.mark.slow
@on_ranks(1)
def test_loss_of_the_users_own_gets_outputs_in_fp32_under_bf16(tmp_path):
    def per_token(outputs, labels, num_items_in_batch):
        seen.append(outputs.logits.dtype)
        return by_sequence(outputs.logits, labels).sum() / num_items_in_batch

    class Wrapping(parcomp.Trainer):  # Its logits are never built.
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    seen, settings = [], {"bf16": True, "max_steps": 1}
    with launched():
        trainer = ours(
            tiny(layers=1), tmp_path, settings, train_dataset=texts(4), compute_loss_func=per_token
        )
        trainer.train()
        ours(trainer.model, tmp_path, settings, Wrapping, train_dataset=texts(4)).train()
    assert seen == [torch.float32] * 2
    inputs = collate(texts(2)) | {"labels": None}
    assert trainer.model(**inputs).logits.dtype == torch.bfloat16


@pytest.mark.slow
@on_ranks(2)
def test_streams_and_a_rank_without_labels_match(tmp_path):
    rows = texts(11)
    for row in rows[2:4]:  # all that the second rank has in the first call
        row["labels"] = torch.full_like(row["labels"], IGNORED)

    def count(prediction, compute_result):
        seen.append(len(prediction.label_ids))
        return {"calls": len(seen), "rows": sum(seen), "cleared": seen.clear() or 0} if compute_result else {}

    seen = []
    settings = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "batch_eval_metrics": True}
    options = {"train_dataset": Stream(rows), "eval_dataset": texts(5), "compute_metrics": count}
    got, *_ = match(tiny, tmp_path, {}, settings, **options)
    assert got.state.log_history[-2]["eval_rows"] == 5
    with launched():
        again = ours(got.model, tmp_path, {"dataloader_num_workers": 1}, compute_metrics=likelihood)
        listed, streamed = (again.evaluate(kind(texts(5))) for kind in (list, Stream))
    assert [streamed[name] for name in ("eval_loss", "eval_by_place", "eval_rows")] == pytest.approx(
        [listed["eval_loss"], listed["eval_by_place"], 5]
    )


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw_torch", "sgd", "adagrad", "rmsprop"])
@on_ranks(2)
def test_each_accepted_optimizer_steps(optim, tmp_path):
    with launched():
        settings = {"optim": optim, "max_steps": 3, "learning_rate": 1e-3, "max_grad_norm": 0}
        trainer = ours(tiny(layers=1), tmp_path, settings, train_dataset=texts(4))
        trainer.train()
    first, second, third = (line["loss"] for line in trainer.state.log_history[:3])
    assert first > second > third


@pytest.mark.slow
@on_ranks(2)
def test_ranks_that_share_a_batch_mask_it_alike_in_their_workers(tmp_path):
    def masking(rows):
        batch = collate(rows)
        return batch | {"input_ids": torch.randint(VOCAB, batch["input_ids"].shape)}

    with launched():
        settings = {"dataloader_num_workers": 1, "train_sampling_strategy": "group_by_length", "max_steps": 2}
        options = {"train_dataset": texts(8), "data_collator": masking, "plan": parcomp.Plan(tp=2)}
        trainer = ours(None, tmp_path, settings, model_init=lambda: tiny(layers=1), **options)
        torch.manual_seed(dist.get_rank())
        batches = from_every_rank([x["input_ids"].tolist() for x in trainer.get_train_dataloader()])
        assert batches[0] == batches[1]
        assert trainer.train().global_step == 2


@on_ranks(2)
def test_model_init_never_holds_two_models(tmp_path):
    def make():
        assert not made or made[0]() is None
        made.append(weakref.ref(model := OwnMean()))
        return model

    made = []
    with launched():
        trainer = ours(None, tmp_path, model_init=make)
        with pytest.raises(ValueError, match="requires a train_dataset"):
            trainer.train()
    assert len(made) == 2


@pytest.mark.parametrize("kind", [list, SizedStream])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [1, 6, 7, 11])
def test_ranks_together_read_one_processs_batches(kind, drop_last, count):
    def loader(rows):
        return DataLoader(kind(range(count)), rows, drop_last=drop_last, collate_fn=lambda x: {"x": x})

    ranks = [DealtLoader(loader(2), rank, 3, seed=0) for rank in range(3)]
    joined = [[x for batch in step for x in batch["x"][: batch.rows]] for step in zip(*ranks, strict=True)]
    assert joined == [batch["x"] for batch in loader(6)]
    assert [len(rank) for rank in ranks] == [len(joined)] * 3


class Shuffling(Stream):
    def __iter__(self):
        rows = random.sample(self.rows, len(self.rows))
        while rows:
            yield rows.pop((np.random.randint(99) + int(torch.randint(99, ()))) % len(rows))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_stream_that_shuffles_with_global_generators_is_the_same_on_every_rank(workers):
    options = {"num_workers": workers, "persistent_workers": bool(workers), "collate_fn": lambda x: {"x": x}}
    ranks = [DealtLoader(DataLoader(Shuffling(range(12)), 2, **options), rank, 2, seed=0) for rank in (0, 1)]

    def read(epoch):
        for rank in ranks:
            rank.set_epoch(epoch)
        return [x for step in zip(*ranks, strict=True) for batch in step for x in batch["x"]]

    before = random.getstate(), torch.get_rng_state().tolist()
    first, second = read(0), read(1)
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
