# Three images, as the targets api, worker-cpu and worker-cuda. From the top of a clone:
#   docker build -f docker/Dockerfile --target api -t tuneyard-api .
ARG BASE_IMAGE=docker.io/library/python:3.11.16-slim-bookworm
ARG CONDA_IMAGE=docker.io/mambaorg/micromamba:2.3.3

FROM ${CONDA_IMAGE} AS conda


FROM ${BASE_IMAGE} AS base
# tini passes signals on, and reaps the ranks that a killed process leaves.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp tuneyard \
    && install -d -o tuneyard -g tuneyard /data /data/storage /data/cache /data/compiled /data/models \
    && python3 -m venv /opt/venv
# USER is for a platform that chooses its own uid, which has no name; torch asks for one.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/tmp \
    USER=tuneyard \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    TUNEYARD_STORAGE=/data/storage \
    TUNEYARD_LOG_FORMAT=json
ENTRYPOINT ["tini", "-s", "--", "tuneyard"]


FROM base AS lists
WORKDIR /source
COPY pyproject.toml constraints.txt docker/requirements.py ./
RUN mkdir /lists && python requirements.py /lists


FROM base AS wheel
WORKDIR /source
COPY . .
RUN PIP_CONSTRAINT=constraints.txt pip wheel --no-deps --wheel-dir /wheel .


FROM base AS llama-cpp
COPY --from=conda /bin/micromamba /usr/local/bin/
COPY tuneyard/core/llama_cpp.py /source/
RUN python /source/llama_cpp.py /opt/llama.cpp


FROM base AS api
COPY --from=lists /lists/api.txt /source/constraints.txt /opt/lists/
RUN pip install --requirement /opt/lists/api.txt --constraint /opt/lists/constraints.txt
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
# Or glibc keeps the freed parts of transfers to S3.
ENV MALLOC_MMAP_THRESHOLD_=1048576
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["serve", "--host", "0.0.0.0"]


FROM base AS worker
# torch.compile and Triton build C and C++ while a job runs. Python's headers come with the base.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ENV TUNEYARD_CACHE=/data/cache \
    TUNEYARD_HEARTBEAT_FILE=/tmp/heartbeat \
    TUNEYARD_LLAMA_CPP=/opt/llama.cpp \
    HF_HOME=/data/models
COPY --from=llama-cpp /opt/llama.cpp /opt/llama.cpp
COPY --from=lists /lists/torch.txt /opt/lists/
HEALTHCHECK --interval=30s --timeout=20s --start-period=360s CMD ["tuneyard", "probe", "--ready"]
CMD ["worker"]


FROM worker AS worker-cpu
# PyPI's torch brings gigabytes of CUDA. For a mirror, change this to its address or to --find-links=FOLDER.
ARG TORCH_SOURCE=--index-url=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps "$TORCH_SOURCE" --requirement /opt/lists/torch.txt
COPY --from=lists /lists/worker.txt /source/constraints.txt /opt/lists/
RUN pip install --requirement /opt/lists/worker.txt --constraint /opt/lists/constraints.txt
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001:10001


FROM worker AS cuda
# NCCL looks for these at run time. Without them it passes over InfiniBand and RoCE, and nodes talk over TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
# PyPI's torch brings CUDA's libraries, and pins `cuda-toolkit`, whose compiler is thus of the very same release.
# DeepSpeed requires that compiler, and flash-attn is built with it. The linker looks for an unversioned libcudart.
ENV CUDA_HOME=/opt/venv/lib/python3.11/site-packages/nvidia/cu13
RUN pip install --requirement /opt/lists/torch.txt "cuda-toolkit[nvcc,cccl]" \
    && ln -s libcudart.so.13 "$CUDA_HOME/lib/libcudart.so"
# /usr/local/nvidia is where some clusters mount the driver. `utility` brings nvidia-smi, by which GPUs are found.
ENV PATH=$PATH:$CUDA_HOME/bin:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TUNEYARD_DEVICE=gpu \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0"


FROM cuda AS worker-cuda
# The GPUs to compile flash-attn for: 80 (Ampere and Ada), 90 (Hopper), 100 and 120 (Blackwell). Empty leaves it out.
ARG FLASH_ATTN_CUDA_ARCHS="80;90;100;120"
# Compilers at once. Unset, flash-attn chooses by the cores and the free memory.
ARG MAX_JOBS
# This release compiles as C++17, which torch's headers allow up to 2.13.
RUN if [ -n "$FLASH_ATTN_CUDA_ARCHS" ]; then \
        pip install ninja==1.13.2 packaging==26.3 psutil==7.2.2 wheel==0.45.1 \
        && FLASH_ATTENTION_FORCE_BUILD=TRUE pip install --no-build-isolation --no-deps flash-attn==2.8.3.post2 \
        && python -c "import torch, flash_attn_2_cuda"; \
    fi
COPY --from=lists /lists/worker.txt /source/constraints.txt /opt/lists/
RUN pip install --requirement /opt/lists/worker.txt --constraint /opt/lists/constraints.txt
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001:10001
