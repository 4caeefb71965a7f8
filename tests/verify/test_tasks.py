"""Each kind of transformers model gets a batch from which it computes its own loss."""

import pytest
import transformers

from parcomp.verify.shrink import shrink
from parcomp.verify.tasks import make_batch, padded


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2LMHeadModel", {}),
        ("BertForMaskedLM", {}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForSequenceClassification", {"num_labels": 9, "problem_type": "multi_label_classification"}),
        ("BartForSequenceClassification", {}),
        ("BertForTokenClassification", {}),
        ("BertForQuestionAnswering", {}),
        ("T5ForConditionalGeneration", {"decoder_start_token_id": 0}),
        ("WhisperForConditionalGeneration", {}),
        ("ViTForImageClassification", {}),
    ],
)
def test_the_model_computes_a_loss(name, settings):
    architecture = getattr(transformers, name)
    model = architecture(shrink(architecture.config_class(**settings)))
    batch = make_batch(model, rows=3, length=9, seed=0)
    for inputs in (batch, padded(batch)) if "input_ids" in batch else (batch,):
        loss = model(**inputs).loss
        assert loss.isfinite() and loss > 0
