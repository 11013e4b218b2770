"""torch's own switches for its kernels, which `sdpa_kernel` and `enable_*_sdp` set, and what they mean to `auto`."""

from typing import NamedTuple

from torch.backends import cuda

# By backend, the switch of the kernel that it calls. `sdpa` and `mps` leave the choice to torch.
_SWITCH = {"flash": "flash", "cpu": "flash", "efficient": "efficient", "cudnn": "cudnn"}
_ALWAYS = ("sdpa", "mps", "chunked")


def read() -> tuple[bool, bool, bool, bool]:
    """The fields of Switches as a plain tuple, which is quicker to make on every call."""
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()


class Switches(NamedTuple):
    flash: bool = True
    efficient: bool = True
    cudnn: bool = True
    math: bool = True

    @property
    def off(self) -> str:
        return ",".join(name for name, on in self._asdict().items() if not on)

    @property
    def narrowed(self) -> bool:
        """Whether the caller has picked a kernel. Many programs turn off only cuDNN or math, to avoid a fault."""
        return not (self.flash and self.efficient)

    def allow(self, backend: str) -> bool:
        if backend in _SWITCH:
            return getattr(self, _SWITCH[backend])
        return backend in _ALWAYS or not self.narrowed
