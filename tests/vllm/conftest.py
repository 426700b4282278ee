import os

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_TARGET_DEVICE="cpu",
    GLOO_SOCKET_IFNAME="lo",
    # Otherwise glibc keeps freed buffers, and a rank's peak memory varies with their order.
    MALLOC_MMAP_THRESHOLD_="131072",
)
