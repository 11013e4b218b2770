"""The nodes' titles, as errors and advice name them."""

MODEL, SPARSE, WAN_WRAPPER = "AttnSwitch Model", "AttnSwitch Sparse", "AttnSwitch WanVideoWrapper"
VAE, REPORT, BENCHMARK = "AttnSwitch VAE", "AttnSwitch Report", "AttnSwitch Benchmark"
