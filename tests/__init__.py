"""Set before any library reads it: the tests stay on loopback, and each process keeps to one core."""

import os

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_SECRET_ACCESS_KEY="testing",
    GLOO_SOCKET_IFNAME="lo",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_ENDPOINT="http://127.0.0.1:1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
