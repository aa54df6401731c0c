"""Gives a Transformers or TRL trainer a tlcoord.torch.State.

tlcoord.transformers.attach(trainer)
trainer.train()
"""

import contextlib
import dataclasses
import functools
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from tlcoord._state import contents
from tlcoord._state.saved import Saved
from tlcoord.torch import State

__all__ = ["attach"]

# Trainer resumes only from a folder. These are its methods that would read our state from there.
_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler")
_WRAPPED = (*_LOADERS, "_load_rng_state", "_maybe_log_save_evaluate")
# A trainer with other values is another run, and not this one going on.
_IDENTITY = ("learning_rate", "weight_decay", "seed", "gradient_accumulation_steps", "per_device_train_batch_size")


def attach(trainer: Any) -> None:
    """Makes `trainer.train()` resume where the job's last attempt was, and report its steps and loss."""
    if missing := [name for name in _WRAPPED if not hasattr(trainer, name)]:
        raise TypeError(f"attach needs a Trainer of Transformers 4.46 or later; this object has no {missing[0]}")
    if getattr(trainer, "is_deepspeed_enabled", False):
        raise ValueError("attach does not support DeepSpeed, which keeps its own state; use FSDP or DDP")
    if not any(isinstance(callback, _Attachment) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(_Attachment(trainer))


def _describe_data(dataset: Any) -> str:
    """Its length, and a checksum of its first row where that can be read with no random transform in the way."""
    if not hasattr(dataset, "__len__") or len(dataset) == 0:
        return "a stream"
    first: object = ""
    if isinstance(dataset, list):
        first = dataset[0]
    elif hasattr(dataset, "with_format"):
        first = dataset.with_format("arrow")[0].to_pylist()
    text = json.dumps(first, default=lambda value: value.tolist() if hasattr(value, "tolist") else "")
    return f"{len(dataset)} rows, the first with the checksum {zlib.crc32(text.encode()):08x}"


class _Bookkeeping:
    """The trainer's own counters, as an object for State."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._data_identity = _describe_data(trainer.train_dataset)

    def identity(self) -> dict[str, Any]:
        model = getattr(getattr(self._trainer.model, "config", None), "name_or_path", "")
        return {name: getattr(self._trainer.args, name) for name in _IDENTITY} | {
            "model": model,
            "data": self._data_identity,
        }

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        fields = {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)}
        return {
            "identity": json.dumps(self.identity()),
            "state": json.dumps(fields),
            "unlogged_loss": float(trainer._tr_loss) if hasattr(trainer, "_tr_loss") else 0.0,
            "logged_step": trainer._globalstep_last_logged,
            "callbacks": json.dumps({name: each.state()["attributes"] for name, each in self._callbacks().items()}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Trainer has read its TrainerState already."""
        for name, attributes in json.loads(state["callbacks"]).items():
            if name in self._callbacks():
                vars(self._callbacks()[name]).update(attributes)
        if hasattr(self._trainer, "_tr_loss"):
            self._trainer._tr_loss += state["unlogged_loss"]
            self._trainer._globalstep_last_logged = state["logged_step"]
            # Its final train_loss is a mean over this attempt's steps.
            self._trainer._total_loss_scalar -= state["unlogged_loss"]

    def _callbacks(self) -> dict[str, Any]:
        """Those that have a state, such as EarlyStoppingCallback."""
        callbacks = self._trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)}


class _Attachment(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._bookkeeping = _Bookkeeping(trainer)
        self._state: State | None = None
        self._saved: Saved | None = None
        self._loss: Any = None
        self._unlogged_loss: Any = None
        self._has_epoch_ended = False
        self._train = trainer.train
        self._log_save_evaluate = trainer._maybe_log_save_evaluate
        trainer.train = functools.wraps(trainer.train)(lambda *args, **kwargs: self._run(*args, **kwargs))
        trainer._maybe_log_save_evaluate = self._finish_step

    def _run(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._state is not None:
            raise RuntimeError(
                "an attached trainer can train once, since a restart could not tell which call to resume"
            )
        self._state = State()
        self._state._begin()
        self._saved = next(self._state._candidates(), None)
        if self._saved is None:
            return self._train(resume_from_checkpoint, *args, **kwargs)
        with self._resuming(self._saved) as folder:
            return self._train(folder, *args, **kwargs)

    @contextlib.contextmanager
    def _resuming(self, saved: Saved) -> Iterator[str]:
        bookkeeping = saved.skeleton["objects"].get("trainer")
        if bookkeeping is None:
            raise self._refusal("it is not a trainer's")
        before = json.loads(bookkeeping["identity"])
        for name, value in self._bookkeeping.identity().items():
            if before[name] != value:
                raise self._refusal(f"its {name} is {before[name]}, and this trainer's is {value}")
        for name in _LOADERS:
            setattr(self._trainer, name, lambda *_args, **_kwargs: None)
        self._trainer._load_rng_state = self._load_random_state
        try:
            with tempfile.TemporaryDirectory() as folder:
                with open(os.path.join(folder, TRAINER_STATE_NAME), "w") as file:
                    file.write(bookkeeping["state"])
                yield folder
        finally:
            for name in (*_LOADERS, "_load_rng_state"):
                delattr(self._trainer, name)

    def _load_random_state(self, _folder: str) -> None:
        """Trainer calls it once it has skipped the batches that are done."""
        if self._saved is not None and not self._saved.is_new_rank:
            contents.set_random_state(self._saved.skeleton["random"])

    def _refusal(self, reason: str) -> ValueError:
        assert self._saved is not None
        return ValueError(
            f"cannot resume from {self._saved.source.description}: {reason}; to start over, move that folder away or "
            "choose another output"
        )

    def on_train_begin(self, _args: Any, progress: Any, _control: Any, **_kwargs: Any) -> None:
        assert self._state is not None
        trainer = self._trainer
        model = trainer.model_wrapped
        objects = {"model": model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        objects |= {"scaler": trainer.accelerator.scaler, "trainer": self._bookkeeping}
        self._state._objects = contents.Objects({name: value for name, value in objects.items() if value is not None})
        self._state._fields["steps"] = progress.max_steps
        if self._saved is None:
            return
        if progress.global_step >= progress.max_steps:
            raise self._refusal(f"it is at step {progress.global_step}, and this trainer ends at {progress.max_steps}")
        if not self._state._load(self._saved):
            raise OSError(self._state._problems[-1])

    def on_log(self, _args: Any, _progress: Any, _control: Any, logs: Any = None, **_kwargs: Any) -> None:
        self._loss = (logs or {}).get("loss", self._loss)

    def on_epoch_end(self, *_args: Any, **_kwargs: Any) -> None:
        self._has_epoch_ended = True

    def _finish_step(self, unlogged_loss: Any, *args: Any, **kwargs: Any) -> Any:
        """A step is committed after its evaluation and its save, so that a resumed run leaves neither out."""
        assert self._state is not None
        progress = self._trainer.state
        has_epoch_ended, self._has_epoch_ended = self._has_epoch_ended, False
        if not has_epoch_ended and self._unlogged_loss is not None:
            self._loss = unlogged_loss - self._unlogged_loss
        result = self._log_save_evaluate(unlogged_loss, *args, **kwargs)
        self._unlogged_loss = unlogged_loss.clone()
        if progress.global_step <= self._state._step or (float(progress.epoch).is_integer() and not has_epoch_ended):
            return result
        # Trainer would take one step too many if it resumed at its last.
        if self._trainer.control.should_training_stop:
            self._state._report(progress.global_step, self._loss)
        else:
            self._state.commit(progress.global_step, loss=self._loss)
        return result
