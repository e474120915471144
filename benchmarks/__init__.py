"""Speed and memory targets, as ratios from one run. `python -m benchmarks --help` lists the parts."""

import os

os.environ.update(
    AWS_ACCESS_KEY_ID="benchmark",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_SECRET_ACCESS_KEY="benchmark",
    GLOO_SOCKET_IFNAME="lo",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
