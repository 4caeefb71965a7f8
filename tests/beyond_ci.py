"""Tests that run only with --slow, to keep CI near half an hour. Each is the start of a test's id."""

_TP, _MODELS = (
    "tests/partition/test_language_models.py::test_",
    "tests/training/test_language_models.py::test_",
)

BEYOND_CI = (
    f"{_TP}awkward_shapes[groups that",
    f"{_TP}awkward_shapes[a KV head shared",
    f"{_TP}awkward_shapes[uneven heads",
    f"{_TP}every_kind_of_call",
    f"{_TP}plain_operators",
    f"{_TP}bf16_on_a_left_padded_batch",
    f"{_TP}dropout_is_replayed",
    f"{_MODELS}llama_matches_in_gradients_norm_and_weights[4-1-",
    f"{_MODELS}llama_matches_in_gradients_norm_and_weights[4-4-",
    f"{_MODELS}family_matches_on_plain_padded_and_packed_batches[qwen2",
    f"{_MODELS}family_matches_on_plain_padded_and_packed_batches[qwen3",
    f"{_MODELS}router_loss_has_the_same_weight_under_every_plan[2-1",
    f"{_MODELS}lora_trains_in_flat_memory",
    "tests/context/test_language_models.py::test_one_trace_serves_every_length[gather",
    "tests/context/test_language_models.py::test_padding_documents_and_windows_reach_across_shares[mistral-ga",
    "tests/cli/test_inspection.py::test_code_is_what_a_real_compile_runs",
    "tests/cli/test_verify.py::test_a_preset_with_a_plan_file_passes",
    "tests/measure/test_rehearse.py::test_a_rank_computes_with_values_like_a_real_ones",
    "tests/partition/test_rules.py::test_what_torch_tags_as_pointwise_is_so",
    "tests/planner/test_gradients.py::test_global_tokens_makes_the_planner",
    "tests/runtime/test_hierarchy.py::test_weights_and_gradients_travel_in_bf16",
    "tests/test_benchmarks.py::test_both_sides_compute_the_unmodified_models_loss",
    "tests/test_benchmarks.py::test_one_rank_steps_train_the_model",
    "tests/test_examples.py::test_train_starts_from_the_folders_weights",
    "tests/training/test_launch.py::test_script_trains_and_exits_cleanly[torchrun",
)
