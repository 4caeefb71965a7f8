"""Keeps transformers from fetching, or asking to run, what a config points to."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_prompts() -> Iterator[None]:
    """A part of a model that needs remote code is then an error, and no question on the terminal."""
    from transformers import dynamic_module_utils as remote

    before, remote.TIME_OUT_REMOTE_CODE = remote.TIME_OUT_REMOTE_CODE, 0
    try:
        yield
    finally:
        remote.TIME_OUT_REMOTE_CODE = before


@contextmanager
def isolated() -> Iterator[None]:
    """Also offline, since some constructors fetch a pretrained backbone, or a kernel's code."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        with without_prompts():
            yield
    finally:
        constants.HF_HUB_OFFLINE = before
