"""Loads a diffusers pipeline from safetensors alone, running no code of the model's own."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..installer import commands
from ..patcher.device import describe, version_pair
from ..patcher.errors import InputError
from ..patcher.reasons import COMMAND_LINE, Wording
from . import denoisers, load_errors, placement, schedulers
from .load_errors import PICKLES, WHAT_TO_GIVE
from .loras import Lora, add_loras
from .meters import free_bytes
from .user_files import existing, with_strength

MODULAR_INDEX = "modular_model_index.json"
INDEXES = ("model_index.json", MODULAR_INDEX)
_JOBS_INPUTS = {"prompt", "image", "num_inference_steps", "height", "width", "num_frames"}
# Pipelines whose own weights also start from a picture.
_FROM_PICTURE = {"LTXPipeline": "LTXImageToVideoPipeline", "LTX2Pipeline": "LTX2ImageToVideoPipeline"}
_TEXT_ENCODERS = ("text_encoders.", "cond_stage_model.", "conditioner.")  # in a checkpoint
VARIANTS = (None, "fp16", "bf16")  # many models come with only files like model.fp16.safetensors


class Parts(NamedTuple):
    """What a job adds to a model, or changes in it."""

    config: str | None = None  # a hub id or folder with a single file's settings; by default it is inferred
    transformers: tuple[str, ...] = ()
    loras: tuple[str, ...] = ()  # each is FILE or FILE:STRENGTH
    low_noise_loras: tuple[str, ...] = ()
    scheduler: str | None = None
    shift: float | None = None
    from_picture: bool = False  # the job gives a first frame


def _dtype_option(kind: Any, device: torch.device) -> dict[str, torch.dtype]:
    """diffusers 0.40 renamed the option and warns of the old name. Earlier releases ignore the new one."""
    import diffusers

    return {"dtype" if version_pair(diffusers.__version__) >= (0, 40) else "torch_dtype": _dtype(kind, device)}


def _dtype(kind: Any, device: torch.device) -> torch.dtype:
    described = describe(device)
    architecture = torch.cuda.get_device_properties(device).gcnArchName if described.kind == "rocm" else ""
    dtype = placement.number_format(described, architecture)
    unconditional = not inspect.signature(kind.__call__).parameters.keys() & {"prompt", "state"}
    # Those pipelines hand their result straight to NumPy, which has no bfloat16.
    return torch.float16 if unconditional and dtype == torch.bfloat16 else dtype


def _holds(path: Path, prefixes: tuple[str, ...]) -> bool:
    """Whether a .safetensors file has such weights. Reads only its header."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        names = file.keys()
    return any(name.startswith(prefixes) and "lora" not in name for name in names)


def is_checkpoint(path: Path) -> bool:
    """Whether a .safetensors file is a whole model, and not a LoRA or one part."""
    return _holds(path, ("first_stage_model.", "vae."))


def _model_index(source: str) -> dict[str, Any]:
    from diffusers import DiffusionPipeline, ModularPipeline

    try:
        return DiffusionPipeline.load_config(source)
    except OSError:
        with contextlib.suppress(OSError):
            return ModularPipeline.load_config(source)
        raise


def _classes(index: dict[str, Any]) -> dict[str, list[Any]]:
    """Each part's library and class. A modular index has them in a third place too."""
    parts = {name: part for name, part in index.items() if isinstance(part, list) and name[0] != "_" and part}
    return {name: (part[2].get("type_hint") if part[2:] else None) or part[:2] for name, part in parts.items()}


def _checked(config: dict[str, Any], source: str) -> Any:
    """The pipeline's class. diffusers would import whatever module a model_index.json names."""
    import diffusers

    libraries = {part[0] for name, own in _classes(config).items() for part in (own, config[name])}
    foreign = [
        library
        for library in libraries - {None, "diffusers", "transformers"}
        if isinstance(library, str) and not hasattr(diffusers.pipelines, library)
    ]
    if Path(source).is_dir():  # a file named like a library is run in its place
        shadows = {f"{library}.py" for library in libraries}
        foreign += [
            file.name for pattern in ("*.py", "*/*.py") for file in Path(source).glob(pattern) if file.name in shadows
        ]
    name = config.get("_class_name")
    if foreign or not isinstance(name, str) or not hasattr(diffusers, name):
        raise InputError(
            f"{source} needs code that is not part of diffusers {diffusers.__version__} ({foreign or name}). "
            f"Update diffusers with `{commands.here().pip_install('-U', 'diffusers')}`, "
            "or load it yourself and call `attnswitch.patch(pipe)`."
        )
    return getattr(diffusers, name)


def _denoisers(paths: Sequence[Path], place: str, index: dict[str, Any], dtype: dict[str, Any]) -> dict[str, Any]:
    """The parts that these files replace."""
    import diffusers

    classes = _classes(index)
    parts = [part for part in denoisers.PARTS if classes.get(part, [None])[0] == "diffusers"]
    if len(paths) > len(parts):
        raise InputError(f"{len(paths)} transformer files were given, and this model has room for {len(parts)}.")
    loaded = {}
    for part, path in zip(parts, paths, strict=False):
        try:
            loaded[part] = denoisers.load_denoiser(
                getattr(diffusers, classes[part][1]), path, place, part, dtype_option=dtype
            )
        except Exception as error:  # diffusers, gguf and safetensors each have their own kinds
            raise load_errors.not_loaded(path, part, error) from error
    return loaded


def _wan_2_2(shapes: dict[str, Any]) -> str | None:
    """diffusers takes these two for Wan 2.1's model for pictures, which alone has `img_emb`."""
    patches = next((shape for name, shape in shapes.items() if name.endswith("patch_embedding.weight")), (0, 0))
    if any("img_emb" in name or "vace" in name for name in shapes):
        return None
    name = {(3072, 48): "TI2V-5B", (5120, 36): "I2V-A14B"}.get((patches[0], patches[1]))
    return name and f"Wan-AI/Wan2.2-{name}-Diffusers"


def _family_of(path: Path) -> str | None:
    """The hub id of the model that diffusers takes a file's weights for. Reads only their names and sizes."""
    from diffusers.loaders import single_file_utils
    from safetensors import safe_open

    if path.suffix.lower() == ".gguf":
        from gguf import GGUFReader

        shapes = {tensor.name: tensor.shape.tolist()[::-1] for tensor in GGUFReader(path).tensors}
    else:
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes = {name: file.get_slice(name).get_shape() for name in names}
    if family := _wan_2_2(shapes):
        return family
    outline = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    is_known = single_file_utils.infer_diffusers_model_type(outline) != "v1"  # which is also its default
    if is_known or (path.suffix.lower() != ".gguf" and is_checkpoint(path)):
        return single_file_utils.fetch_diffusers_config(outline)["pretrained_model_name_or_path"]
    return None


def _one_part(path: Path, wording: Wording) -> InputError:
    try:
        family = _family_of(path)
    except Exception:  # gguf and safetensors each have their own kinds
        return InputError(f"{path.name} is damaged, or not in a format that can be loaded here. {WHAT_TO_GIVE}")
    if family is None and path.suffix.lower() != ".gguf":
        return InputError(
            f"{path.name} has no VAE, so it is a LoRA or one part of a model. Name the whole model, and give this "
            f"file with {wording.names['lora']} or {wording.names['transformer']}."
        )
    typed = commands.here().attnswitch("run", family or "MODEL", "--transformer", str(path))
    example = f", as in `{typed}`" if wording is COMMAND_LINE else ""
    return InputError(
        f"{path.name} is a transformer alone, with no text encoder or VAE. Name the diffusers model that it belongs "
        f"to, and give this file with {wording.names['transformer']}{example}."
    )


def _from_checkpoint(
    path: Path, parts: Parts, device: torch.device, paths: list[Path], wording: Wording
) -> tuple[Any, list[str]]:
    """The pipeline, and a note if only its transformer is from the file."""
    if not (config := parts.config or _family_of(path)):
        raise _one_part(path, wording)
    # diffusers takes a part that the checkpoint lacks from the settings' folder, in any format.
    for file in Path(config).glob("*/diffusion_pytorch_model.bin"):
        if not file.with_suffix(".safetensors").exists():
            raise InputError(f"{file} is a pickle, which can run code. Give a folder without it for the settings.")
    try:
        index = _model_index(config)
    except OSError as error:
        remedy = load_errors.explain(config, error) if load_errors.is_gated(error) else "Check that you are online."
        raise InputError(
            f"{path.name} holds only weights, and its settings could not be had from {config}. "
            f"{remedy} Or give a diffusers folder of the same family with {wording.names['config']}."
        ) from None
    kind = _checked(index, config)
    # diffusers cannot load Wan's from a file, and LTX's has no text encoder.
    if not hasattr(kind, "from_single_file") or ("transformer" in index and not _holds(path, _TEXT_ENCODERS)):
        second = [path] if "transformer_2" in _needed(index) else []
        pipe = _from_folder_or_hub(config, device, paths or [path, *second], parts.from_picture)
        return pipe, [f"Only the transformer is from {path.name}. The text encoder and VAE are its family's."]
    dtype = _dtype_option(kind, device)
    given = _denoisers(paths or ([path] if denoisers.formats_in(path) else []), config, index, dtype)
    return kind.from_single_file(str(path), config=config, **given, **dtype), []


def _needed(index: dict[str, Any]) -> list[str]:
    return [name for name in _classes(index) if any(index[name][:2])]


def without_video(processor: Any) -> Any:
    """A job gives no video, and that part of a processor would need torchvision, which has to match torch's build."""

    def init(self: Any, image_processor: Any = None, tokenizer: Any = None, **options: Any) -> None:
        processor.__init__(self, image_processor, tokenizer, chat_template=options.get("chat_template"))

    return type(processor.__name__, (processor,), {"__init__": init})


def _modular(kind: Any, place: str, given: dict[str, Any], dtype: dict[str, Any]) -> Any:
    """With the parts that a job from a prompt or a picture needs. H3 has a second large model for references."""
    pipe = kind.from_pretrained(place)
    blocks = pipe.blocks
    workflows = [blocks.get_workflow(name) for name in getattr(blocks, "_workflow_map", None) or ()] or [blocks]
    usable = [each for each in workflows if {own.name for own in each.inputs if own.required} <= _JOBS_INPUTS]
    names = {spec.name for each in usable or workflows for spec in each.expected_components}
    for name in sorted(names.intersection(pipe.pretrained_component_names) - given.keys()):
        spec = pipe.get_component_spec(name)
        if os.path.isdir(place):  # its index names the hub, even in a folder that has the parts
            spec.pretrained_model_name_or_path, spec.subfolder = place, spec.subfolder or name
            if not any(Path(place, spec.subfolder).glob("*")):
                raise InputError(f"{place} lacks {name}/, which its {MODULAR_INDEX} lists. Download it again.")
        if "video_processor" in getattr(spec.type_hint, "get_attributes", tuple)():
            spec.type_hint = without_video(spec.type_hint)
        is_model = isinstance(spec.type_hint, type) and issubclass(spec.type_hint, torch.nn.Module)
        given[name] = spec.load(**({"use_safetensors": True, **dtype} if is_model else {}))
    pipe.register_components(**given)
    return pipe


def _from_folder_or_hub(place: str, device: torch.device, paths: Sequence[Path], from_picture: bool) -> Any:
    from diffusers import ModularPipeline

    index = _model_index(place)
    if from_picture and (name := _FROM_PICTURE.get(str(index.get("_class_name")))):
        index["_class_name"] = name
    kind, missing = _checked(index, place), []
    given = _denoisers(paths, place, index, dtype := _dtype_option(kind, device))
    if issubclass(kind, ModularPipeline):
        return _modular(kind, place, given, dtype)
    absent = [f"{name}/" for name in _needed(index) if name not in given and not any(Path(place, name).glob("*"))]
    if absent and os.path.isdir(place) and not Path(place, "config.json").exists():  # old models have no subfolders
        raise InputError(f"{place} lacks {' and '.join(absent)}, which its model_index.json lists. Download it again.")
    for variant in VARIANTS:
        try:
            return kind.from_pretrained(place, use_safetensors=True, variant=variant, **given, **dtype)
        except (OSError, ValueError) as error:
            if not load_errors.lacks_weights(error):
                raise
            missing.append(error.with_traceback(None))  # the traceback holds the parts that did load
    raise missing[0]


def _located(source: str) -> Path | None:
    """The model's folder or file, or None for a hub id."""
    path = Path(os.path.expanduser(source))
    is_file = path.suffix.lower() in (".safetensors", ".gguf")
    if path.suffix.lower() in PICKLES:
        raise InputError(f"{path.name} is a pickle, which can run code. Use the model's .safetensors version.")
    if not (source and os.path.exists(path)):
        if not source or is_file or path.is_absolute() or source.startswith((".", "~")):
            raise InputError(f"There is no model at {source!r}. {WHAT_TO_GIVE}")
        return None
    if path.name in INDEXES:
        return path.parent
    if os.path.isfile(path) and not is_file:
        raise InputError(f"{path.name} is not in a format that can be loaded here. {WHAT_TO_GIVE}")
    return path


def load_pipeline(
    source: str, device: torch.device, parts: Parts | None = None, wording: Wording = COMMAND_LINE
) -> tuple[Any, list[str]]:
    """The pipeline on its device, and notes on what was left out of it."""
    parts, notes = parts or Parts(), list[str]()
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")  # diffusers passes it, not the user
    paths = [existing(name, "transformer", (".safetensors", ".gguf")) for name in parts.transformers]
    loras = [
        Lora(existing(name, "LoRA", [".safetensors"]), strength, is_low_noise)
        for names, is_low_noise in ((parts.loras, False), (parts.low_noise_loras, True))
        for name, strength in map(with_strength, names)
    ]
    schedulers.check(parts.scheduler, parts.shift)
    source = source.strip().strip('"')  # as Windows' "Copy as path" gives it
    place = str(path) if (path := _located(source)) else source
    try:
        if path is None or path.is_dir():
            pipe = _from_folder_or_hub(place, device, paths, parts.from_picture)
        elif path.suffix.lower() == ".safetensors" and is_checkpoint(path):
            pipe, notes = _from_checkpoint(path, parts, device, paths, wording=wording)
        elif parts.config:
            pipe = _from_folder_or_hub(parts.config, device, [path, *paths], parts.from_picture)
        else:
            raise _one_part(path, wording)
    except (InputError, ImportError):
        raise
    except Exception as error:  # diffusers, the hub and safetensors each have their own kinds
        raise InputError(load_errors.explain(place, error)) from error
    schedulers.set_scheduler(pipe, parts.scheduler, parts.shift)
    notes += add_loras(pipe, loras)
    placement.place(pipe, device, free_bytes(device) if device.type == "cuda" else None)
    return pipe, notes
