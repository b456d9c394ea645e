"""The ranks' environment. It is an allow-list, so that the worker's own secrets stay with it."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

_ALLOWED = (
    *("PATH", "HOME", "USER", "LANG", "LC_*", "TZ", "TMPDIR", "XDG_CACHE_HOME", "LD_LIBRARY_PATH", "PYTHONPATH"),
    *("NCCL_*", "GLOO_*", "CUDA_*", "NVIDIA_*", "TORCH*", "PYTORCH_*", "TRITON_*", "CC", "CXX"),
    # What NCCL's network plugins read: EFA's libfabric, HPC-X and libibverbs' own.
    *("FI_*", "OFI_*", "UCX_*", "SHARP_*", "RDMAV_*", "IBV_*", "MLX5_*"),
    *("OMP_*", "GOMP_*", "MKL_*", "OPENBLAS_*", "HF_*", "TUNEYARD_REQUIRE_SAFETENSORS"),
    *("*_PROXY", "*_proxy", "SSL_CERT_*", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
)
# Whatever `TUNEYARD_PASS_ENV` matches, one project's ranks must not see another's token.
_NEVER = "TUNEYARD_HUB_TOKENS"


def rank_environment(environment: Mapping[str, str], also_allowed: Sequence[str]) -> dict[str, str]:
    patterns = (*_ALLOWED, *also_allowed)
    allowed = (name for name in environment if any(fnmatchcase(name, each) for each in patterns))
    return {name: environment[name] for name in allowed if name.upper() != _NEVER}
