# Any Debian or Ubuntu whose python3 is 3.11 or 3.12. CUDA's libraries come as Python packages, and the driver from
# the host, so no CUDA base image is needed.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# Triton and torch.compile build C and C++ launchers at run time. tini passes signals on, and reaps subprocesses.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3 python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --non-unique --uid 1000 --user-group --home-dir /home/warmtalk warmtalk \
    && install -d -o warmtalk -g warmtalk /workspace \
    && install -d -m 1777 /home/warmtalk

WORKDIR /opt/warmtalk
ENV UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 UV_COMPILE_BYTECODE=1

# The packages are a layer of their own, which only the lock and the installer can invalidate.
# 0 leaves out flash-attn and TensorRT. With 1, the build fails if either cannot be installed.
ARG ACCELERATORS=1
ARG FLASH_ATTN_WHEEL
COPY constraints.txt pip-freeze.txt ./
COPY warmtalk/__init__.py warmtalk/errors.py warmtalk/
COPY warmtalk/system/atomic.py warmtalk/system/records.py warmtalk/system/
COPY bootstrap/install/*.py bootstrap/install/
RUN python3 -m bootstrap.install.image "${ACCELERATORS}"

COPY . .
RUN python3 -m bootstrap install \
    && python3 -m compileall -q ./*/ \
    && chmod -R go=rX ./* .venv/.lock \
    && install -m 755 bootstrap/install/entrypoint.sh /usr/local/bin/entrypoint

ENV PATH=/opt/warmtalk/.venv/bin:${PATH} \
    HOME=/home/warmtalk \
    USER=warmtalk \
    PYTHONUNBUFFERED=1 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    XFORMERS_IGNORE_FLASH_VERSION_CHECK=1 \
    WARMTALK_WORKSPACE=/workspace \
    WARMTALK_HOST=0.0.0.0 \
    WARMTALK_PORT=7860

WORKDIR /workspace
VOLUME /workspace
EXPOSE 7860

# /health answers while the restore is still running; /ready only once a video can be made.
HEALTHCHECK --interval=30s --timeout=10s --start-period=2m \
    CMD ["python3", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['WARMTALK_PORT']), timeout=8); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]

# There is no USER line: the entrypoint is root just long enough to take over a fresh volume, and runs nothing as root.
ENTRYPOINT ["entrypoint"]
CMD ["warmtalk", "up"]
