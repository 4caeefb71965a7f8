"""`parcomp.Trainer`."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from transformers.trainer_utils import has_length

from parcomp import api
from parcomp.dispatch import dispatcher_of
from parcomp.errors import ParcompError, PlanError, TraceError
from parcomp.example import Arguments
from parcomp.plan import Plan
from parcomp.runtime import collectives
from parcomp.runtime.agreement import together
from parcomp.runtime.mesh import join_world
from parcomp.torch_private import pytree
from parcomp.trainer import arguments
from parcomp.trainer.checkpoints import Checkpointing
from parcomp.trainer.loaders import DealtLoader
from parcomp.trainer.shares import Counting, EvaluationBatches, Shares, StepBatches

_FLAGS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")


class Trainer(Checkpointing):
    """A `transformers.Trainer` that compiles its model under `plan`, and trains as one process would on the
    global batch. `example` and `weights` are those of `parcomp.compile`. A compiled model needs none of them.
    """

    model: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        plan: Plan | None = None,
        example: Arguments | None = None,
        weights: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        args = transformers.TrainingArguments("tmp_trainer") if args is None else args
        self._world = join_world()
        with together(self._world, "Give every rank the same ones.", "parcomp.Trainer") as facts:
            arguments.refuse_conflicts(args, self._world)
            facts["TrainingArguments"] = arguments.shared_settings(args)
            is_compiled = dispatcher_of(model) is not None
            _check(is_compiled, plan, example, weights, options)
            evaluates = options.get("eval_dataset", others[2] if len(others) > 2 else None) is not None
            plan = arguments.plan_for(
                args, model.plan if is_compiled else plan or Plan(), is_compiled, evaluates
            )
        self._compile = functools.partial(
            api.compile, plan=plan, example=example, weights=weights, seed=args.seed
        )
        if model is not None and not is_compiled:
            self._compile(model)
        super().__init__(model, arguments.without_mapped(args), *others, **options)
        self._shares = Shares(self._world, self.model.data_rank, self.model.data_size)
        self._traces_batches = True
        # A rank that is told to stop leaves the loop after any micro-batch.
        tell_callbacks = self.callback_handler.on_substep_end

        def on_substep_end(*args: Any, **kwargs: Any) -> Any:
            self.control = tell_callbacks(*args, **kwargs)
            self._share_control()
            return self.control

        self.callback_handler.on_substep_end = on_substep_end

    def call_model_init(self, trial: Any = None) -> nn.Module:
        if self.model is not None:  # `train` makes a second one, and the plan has room for one.
            self.model = self.model_wrapped = self.optimizer = self.lr_scheduler = None
            callbacks = self.callback_handler
            callbacks.model = callbacks.optimizer = callbacks.lr_scheduler = None
            self.accelerator.free_memory()
        return self._compile(super().call_model_init(trial))

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ParcompError(
            "hyperparameter_search would change the arguments after the plan was fixed. Start a job for each "
            "trial."
        )

    # The model is on its device and sharded already, and accelerate knows nothing of data ranks.

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        accelerator, backward = self.accelerator, self.accelerator.backward
        accelerator.device_placement = False
        accelerator.prepare_model = lambda model, *args, **kwargs: model
        accelerator.prepare_data_loader = self._deal
        accelerator.gather_for_metrics = self._gather
        accelerator.backward = lambda loss, **kwargs: backward(self._shares.weighed(loss), **kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        pass

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return model

    def get_tp_size(self) -> int:
        return self._world.size // self.model.data_size

    def _deal(self, loader: Any, *args: Any, **kwargs: Any) -> DealtLoader:
        if isinstance(loader, DealtLoader):
            return loader
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return DealtLoader(loader, self.model.data_rank, self.model.data_size, seed)

    def num_examples(self, dataloader: Any) -> int:
        whole = getattr(dataloader, "whole", None)
        return len(whole) if hasattr(whole, "__len__") else super().num_examples(dataloader)  # type: ignore[arg-type]

    # Training.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        remedy = "Give every rank the same dataset: parcomp.Trainer deals it out."
        with together(self._world, remedy, "Trainer.train") as facts:
            facts["batches in an epoch"] = str(len(dataloader) if has_length(dataloader) else "unknown")
        return super().set_initial_training_values(args, dataloader)

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **others: Any) -> None:
        if isinstance(train_dataloader, DealtLoader):  # The copy that a resume makes of it is not told.
            train_dataloader.set_epoch(epoch)
        super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **others)

    @property
    def _is_models_own_loss(self) -> bool:
        is_stock = getattr(self.compute_loss, "__func__", None) is transformers.Trainer.compute_loss
        return is_stock and self.compute_loss_func is None

    def compute_loss_context_manager(self) -> ExitStack:
        """As under accelerate's mixed precision, a loss outside the model starts from outputs in fp32."""
        stack = super().compute_loss_context_manager()
        if not self._is_models_own_loss or self.label_smoother is not None:
            stack.enter_context(register_module_forward_hook(_in_fp32))  # A compiled model's own are fixed.
        return stack

    def _counting(self) -> Counting:
        return Counting(
            shifts_labels=self._loss_shifts_labels,
            takes_items=self.model_accepts_loss_kwargs or self.compute_loss_func is not None,
            by_labels=self._is_models_own_loss,
            models_count=self._models_count,
        )

    def _models_count(self, batch: Mapping[str, Any]) -> int | None:
        """The targets of the model's own cross-entropy, where transformers' conventions do not give them."""
        config = getattr(self.model, "config", None)
        is_known = isinstance(config, transformers.PreTrainedConfig) and (
            self._loss_shifts_labels or config.is_encoder_decoder or "labels" not in batch
        )
        if is_known or self.label_smoother is not None or not self._traces_batches:
            return None
        try:
            with torch.set_grad_enabled(self.model.training):  # As in the call, so that one trace serves.
                return int(self.model.forward.count_labels(batch))
        except ParcompError as error:
            # A subclass may change the batch on its way to the model, and a trace that fails is not kept.
            self._traces_batches = not isinstance(error, TraceError)
            return None

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        with together(self._world, call="loading a batch"):
            batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        own = self._shares.of(batches, num_batches, self._counting())
        # One tensor for the whole step, which takes each micro-batch's value in turn.
        items = self._shares.items if own and own[0].items is not None else None
        return StepBatches(batches, own, self._shares), items

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor | None:
        return None if self._shares.current.items is None else self._shares.items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        return self._shares.global_loss(super().training_step(model, inputs, num_items_in_batch))

    def floating_point_ops(self, inputs: Mapping[str, Any]) -> int:
        return super().floating_point_ops(inputs) if self._shares.counts else 0

    def _track_num_input_tokens(self, inputs: Mapping[str, Any]) -> None:
        # Called after each training_step, and before the optimizer's.
        if not self._shares.has_weighed and self.model.data_size > 1:
            raise ParcompError(
                "training_step did not call self.accelerator.backward(loss), which weighs each rank's loss "
                "by its share of the batch. Call that, and not loss.backward()."
            )
        if not self._shares.counts:
            inputs = {name: x[:0] if torch.is_tensor(x) and x.ndim else x for name, x in inputs.items()}
        super()._track_num_input_tokens(inputs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._share_control():
            super()._maybe_log_save_evaluate(*args, **kwargs)
            self._share_control()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        metrics = super()._evaluate(*args, **kwargs)
        self._share_control()  # Whether to save is read next.
        return metrics

    def _share_control(self) -> bool:
        """What a callback asks for on one rank, by its clock or a signal, all ranks do."""
        flags = torch.tensor([int(getattr(self.control, name)) for name in _FLAGS], device=self._world.device)
        collectives.all_reduce_max(flags, self._world.group)
        asked = flags.tolist()
        for name, flag in zip(_FLAGS, asked, strict=True):
            setattr(self.control, name, bool(flag))
        return any(asked)

    # Evaluation.

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        batches = EvaluationBatches(dataloader, self._shares, self._counting())
        self.gather_function = functools.partial(
            self._gather, use_gather_object=self.args.eval_use_gather_object
        )
        training = self._shares.current
        output = super().evaluation_loop(batches, *args, **kwargs)
        self._shares.begin(training)
        metrics = [output.metrics]
        if self._world.group is not None:  # They decide what is saved, so they must be equal to the bit.
            dist.broadcast_object_list(metrics, group=self._world.group, group_src=0)
        return output._replace(metrics=metrics[0], num_samples=batches.global_rows)

    def _gather(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return self._shares.gather(input_data, self.args.eval_batch_size, use_gather_object)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        return None if loss is None else self._shares.global_loss(loss), logits, labels


def _in_fp32(module: nn.Module, args: Any, output: Any) -> Any:
    if dispatcher_of(module) is None:
        return None
    return pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, output)


def _check(is_compiled: bool, plan: Any, example: Any, weights: Any, options: Mapping[str, Any]) -> None:
    api.check_plan(plan)
    if is_compiled and any(given is not None for given in (plan, example, weights)):
        raise PlanError(
            "the model is compiled already, so plan, example and weights would have no effect. Pass the "
            "model as it was before parcomp.compile, or leave them out."
        )
    if not is_compiled and options.get("optimizers", (None,))[0] is not None:
        raise ParcompError(
            "the optimizer holds the parameters that compiling replaces. Call parcomp.compile and then build "
            "it, or pass optimizer_cls_and_kwargs."
        )
