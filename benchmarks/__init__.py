"""Speed and memory targets, as ratios from one run. `python -m benchmarks --help` lists the parts."""

import os

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
