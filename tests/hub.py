"""The one trained model that tests load, at one revision: the hub has served two within a single load."""

import contextlib
from unittest import mock

DDPM = "google/ddpm-cifar10-32"
_REVISION = "267b167dc01f0e4e61923ea244e8b988f84deb80"


def ddpm_folder():
    from diffusers import DiffusionPipeline

    return DiffusionPipeline.download(DDPM, revision=_REVISION, use_safetensors=True)


@contextlib.contextmanager
def ddpm_pinned():
    """Makes code that loads the model by its hub id get that revision."""
    from diffusers import DiffusionPipeline

    def pinned(name):
        load = getattr(DiffusionPipeline, name).__func__

        def method(cls, place, **options):
            return load(cls, place, **(options | {"revision": _REVISION} if place == DDPM else options))

        return mock.patch.object(DiffusionPipeline, name, classmethod(method))

    with pinned("load_config"), pinned("from_pretrained"):
        yield
