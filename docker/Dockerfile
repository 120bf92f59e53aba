# From the repository's root: docker build -f docker/Dockerfile --target cpu|gpu|train|load .
# A private package index goes in as `--secret id=pip.conf,src=FILE`, which no layer keeps.

# Any glibc image whose `python3` is 3.11 or later and has venv.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS packages
RUN python3 -m venv /opt/penchant
ENV PATH=/opt/penchant/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY service service
COPY model_export model_export
COPY loadtest loadtest
# Of the extra for text, a server needs only the tokenizer.
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf pip install --constraint constraints.txt '.[reports,s3]' tokenizers
# So that a new container is ready at once. It takes a minute or two.
RUN penchant compile --out /opt/penchant/kernels

FROM packages AS gpu-packages
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf pip install --constraint constraints.txt '.[gpu]'

# ONNX Runtime's GPU providers are most of its size, and it loads them only when asked.
FROM packages AS cpu-packages
RUN find /opt/penchant -regex '.*/libonnxruntime_providers_\(cuda\|tensorrt\)\.so' -delete

FROM cpu-packages AS load-packages
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf pip install --constraint constraints.txt '.[load]'

# The usual torch brings gigabytes of CUDA.
FROM cpu-packages AS train-packages
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf \
    pip install --constraint constraints.txt --index-url "$TORCH_INDEX" --no-deps torch \
    && pip install --constraint constraints.txt '.[train,text]'

# Only /tmp and /data are written to. /data holds the SQLite store, unless PENCHANT_STORE names another.
FROM ${BASE} AS runtime
RUN useradd --uid 10001 --home-dir /tmp --no-create-home penchant && install -d -o penchant /data
ENV PATH=/opt/penchant/bin:$PATH \
    NUMBA_CACHE_DIR=/tmp/numba \
    XDG_CACHE_HOME=/tmp/cache \
    PENCHANT_KERNELS=/opt/penchant/kernels \
    PENCHANT_HOST=0.0.0.0 \
    PENCHANT_MODELS=/models
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["penchant"]
CMD ["serve"]

FROM runtime AS load
COPY --from=load-packages /opt/penchant /opt/penchant
CMD ["load", "--help"]

FROM runtime AS train
COPY --from=train-packages /opt/penchant /opt/penchant
CMD ["train", "--help"]

# CUDA's libraries come as wheels, so the host supplies only the driver. GKE mounts it at /usr/local/nvidia.
FROM runtime AS gpu
COPY --from=gpu-packages /opt/penchant /opt/penchant
ENV PENCHANT_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# Last, so that it is the default target.
FROM runtime AS cpu
COPY --from=cpu-packages /opt/penchant /opt/penchant
ENV PENCHANT_DEVICE=cpu
