"""The ComfyUI nodes. Loading them imports nothing heavy: the library is imported when a node is first used."""

from .definitions import (
    AttnSwitchBenchmark,
    AttnSwitchModel,
    AttnSwitchReport,
    AttnSwitchSparse,
    AttnSwitchVAE,
    AttnSwitchWanVideoWrapper,
)

_NODES = (
    AttnSwitchModel,
    AttnSwitchSparse,
    AttnSwitchVAE,
    AttnSwitchReport,
    AttnSwitchBenchmark,
    AttnSwitchWanVideoWrapper,
)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {name: name.replace("AttnSwitch", "AttnSwitch ") for name in NODE_CLASS_MAPPINGS}
# The search box ranks words in a title far above aliases.
NODE_DISPLAY_NAME_MAPPINGS["AttnSwitchModel"] += " (faster, Sage)"
WEB_DIRECTORY = "web/comfyui"
