"""The `attnswitch` command. Torch is imported only once the arguments are known to be good."""

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..installer import commands
from ..patcher.typed import layer_patterns, token_ranges

_EXTRAS = {"gradio": "app", "pandas": "app"}
_EXTRAS |= dict.fromkeys(
    ["diffusers", "transformers", "accelerate", "safetensors", "PIL", "psutil", "tqdm", "jinja2", "imageio_ffmpeg"],
    "diffusers",
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that a range such as -256: is no flag

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def _budgets(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers such as 0.05,0.1,0.2") from None


def _seeds(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, or several such as 0,1,2") from None


def _token_ranges(text: str) -> list[tuple[int | None, int | None]]:
    try:
        return token_ranges(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_exact_parts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--exact-steps", type=int, metavar="N", help="keep the first N steps dense, on an exact kernel or your Sage")
    add("--exact-last-steps", type=int, metavar="N", help="the same for the last N steps; 1 suits turbo LoRAs")
    add(
        "--exact-layers",
        type=layer_patterns,
        action="extend",
        metavar="NAMES",
        help="keep these layers exact: names or patterns, such as 'blocks.0.*,blocks.1.*'",
    )
    add(
        "--exact-tokens",
        type=_token_ranges,
        action="extend",
        metavar="RANGES",
        help="for sparse: keep these tokens dense, such as 0:1560,-256: for a first frame and the last 256",
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="attnswitch", description="Faster attention for diffusion models, with the same result.")
    parser.add_argument("--version", action="version", version=f"attnswitch {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    shared = _Parser(add_help=False)
    shared.add_argument("--device", help="such as cpu, cuda:1 or mps (default: the first GPU, else the CPU)")
    shared.add_argument("--json", action="store_true", help="print the result as JSON")

    run = subparsers.add_parser("run", parents=[shared], help="generate with stock and patched attention, and compare")
    run.add_argument("model", help="a hub id, a diffusers folder or a .safetensors checkpoint")
    run.add_argument("--prompt", action="append", help="give it again for more prompts")
    run.add_argument("--negative-prompt")
    run.add_argument("--guidance-scale", type=float, metavar="SCALE", help="default: the model's; 1 for turbo LoRAs")
    run.add_argument("--image", metavar="FILE", help="the first frame, for an image-to-video model")
    run.add_argument("--lora", action="append", metavar="FILE[:STRENGTH]", help="give it again for more")
    run.add_argument(
        "--low-noise-lora", action="append", metavar="FILE[:STRENGTH]", help="the same for Wan 2.2's second transformer"
    )
    run.add_argument(
        "--transformer",
        action="append",
        metavar="FILE",
        help="a .safetensors or .gguf file in place of the model's own; give it again for Wan 2.2's second",
    )
    run.add_argument("--steps", type=int, default=20, help="default: 20")
    run.add_argument(
        "--scheduler", metavar="NAME", help="euler, unipc, lcm, or a diffusers class (default: the model's)"
    )
    run.add_argument("--shift", type=float, help="of the noise schedule, such as 5 for Wan's few-step LoRAs")
    run.add_argument("--seed", type=_seeds, action="extend", help="one, or several such as 0,1,2 (default: 0)")
    run.add_argument("--width", type=int)
    run.add_argument("--height", type=int)
    run.add_argument("--frames", type=int, help="for video models")
    run.add_argument("--backend", default="auto", help="auto, a name, or names in order of preference: flash2,cudnn")
    run.add_argument("--strict", action="store_true", help="fail if the named backends, or a plan, lack a call")
    run.add_argument(
        "--precision",
        choices=("exact", "fast", "sparse"),
        help="exact by default; fast allows quantised kernels; sparse also skips the scores that matter least",
    )
    run.add_argument(
        "--error-budget",
        type=_budgets,
        metavar="ERROR",
        help="a layer's limit (default: 0.05 for fast, 0.1 for sparse), or several to compare: 0.05,0.1,0.2",
    )
    run.add_argument(
        "--min-psnr",
        type=float,
        metavar="DB",
        help="find the fastest setting that stays this close to stock, such as 35",
    )
    run.add_argument(
        "--dense-first-step", action="store_true", help="also try each sparse setting with a dense first step"
    )
    _add_exact_parts(run)
    run.add_argument("--plan", metavar="FILE", help="pin a saved plan, which also gives the options left out")
    run.add_argument("--save-plan", metavar="FILE", help="save the options and the choices made")
    run.add_argument("--capture", metavar="FILE", help="save the model's attention calls, for `bench FILE`")
    run.add_argument("--config", help="for a checkpoint: a hub id or folder with its settings (default: inferred)")
    run.add_argument(
        "--output",
        default="attnswitch-output",
        metavar="PATH",
        help="a folder (default: attnswitch-output), or a file such as out.mp4",
    )

    bench = subparsers.add_parser("bench", parents=[shared], help="time every backend on real models' shapes")
    bench.add_argument("workloads", nargs="*", help="names from --list, or capture files (default: all names)")
    bench.add_argument("--list", action="store_true", help="show the workloads")
    bench.add_argument("--backend", help="only these, separated by commas (default: auto and all for this device)")
    bench.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), help="default: float16, on a CPU float32")
    bench.add_argument("--precision", choices=("exact", "fast", "sparse"), help="the last two allow a small error")
    bench.add_argument("--seconds", type=float, default=0.5, help="time spent on each row (default: 0.5)")

    subparsers.add_parser("doctor", parents=[shared], help="show which backends work here, and how to mend the others")
    subparsers.add_parser("retune", help="forget the cached timings, so that the next run times its calls again")

    script = subparsers.add_parser(
        "exec", allow_abbrev=False, help="run a Python script or web UI unchanged, with all its attention routed"
    )
    script.add_argument("--backend", default="auto", help="auto, a name, or names in order of preference")
    script.add_argument("--strict", action="store_true", help="fail if the named backends, or a plan, lack a call")
    script.add_argument("--precision", choices=("exact", "fast", "sparse"), help="default: the plan's, or exact")
    script.add_argument("--error-budget", type=float, metavar="ERROR", help="for fast and sparse: a layer's limit")
    _add_exact_parts(script)
    script.add_argument("--plan", metavar="FILE", help="pin a saved plan")
    script.add_argument("--save-plan", metavar="FILE", help="save the choices made")
    script.add_argument("--report", metavar="FILE", help="write the report as JSON too")
    script.add_argument(
        "--without",
        action="append",
        default=[],
        choices=("flash_attn", "xformers", "sageattention"),
        help="neither shim this package nor route its calls",
    )
    script.add_argument("-m", dest="as_module", action="store_true", help="the script is a module, as in python -m")
    script.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its own arguments")

    ui = subparsers.add_parser("ui", help="benchmark, generate and check this machine in a browser")
    ui.add_argument("--device", help="such as cpu, cuda:1 or mps (default: the first GPU, else the CPU)")
    ui.add_argument("--port", type=int, help="default: the first free one from 7860")
    ui.add_argument("--open", action="store_true", help="open the page in a browser")
    ui.add_argument("--models", metavar="FOLDER", help="load models from this folder only")
    ui.add_argument(
        "--listen", metavar="ADDRESS", help="serve others too; needs --models, and a password in ATTNSWITCH_PASSWORD"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe cannot hold every file name
    try:
        from ..patcher.errors import AttnSwitchError, is_out_of_memory
    except (ImportError, OSError) as error:
        installer = commands.here().install()
        advice = f"Run `{installer}` for the command that mends it." if installer else "Install it again."
        return _fail(f"torch does not load ({error}). {advice}")
    try:
        result = importlib.import_module(f".{options.command}", __package__).main(options)
    except AttnSwitchError as error:
        return _fail(str(error))
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        return _fail(f"{error.name} is not installed. Run: {commands.here().install_extra(_EXTRAS[error.name])}")
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail("Out of memory. Close other programs, or ask for a smaller size.")
    return result() if callable(result) else result  # a user's script runs out here, where its errors stay its own


def _fail(message: str) -> int:
    print("error: " + " ".join(message.splitlines()), file=sys.stderr)
    return 2
