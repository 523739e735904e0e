# An image with dsparam's wheel, PyTorch and transformers:
#
#     deploy/wheel
#     docker build --tag dsparam --file deploy/Dockerfile dist
#     docker run --rm --init dsparam dsrun --demo
#     docker run --rm --init --gpus all --ipc host --user "$(id -u)" --volume "$PWD:/job" dsparam dsrun train.py
#
# `--build-arg EXTRAS=` leaves out PyTorch, for daemons and dsworker. The wheel needs only the NVIDIA driver, which
# the container runtime supplies, so the base has no CUDA.
FROM debian:12-slim
ARG EXTRAS=hf

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

COPY dsparam-*.whl /tmp/
RUN python3 -m venv /opt/dsparam \
    && /opt/dsparam/bin/pip install --no-cache-dir "$(echo /tmp/dsparam-*.whl)${EXTRAS:+[$EXTRAS]}" \
    && rm /tmp/dsparam-*.whl

# The home and the name serve whichever user the container is run as, since PyTorch asks for both.
RUN useradd --uid 1000 dsparam && install --directory --mode 1777 /job /home/dsparam
ENV PATH=/opt/dsparam/bin:$PATH HOME=/home/dsparam USER=dsparam
USER 1000
WORKDIR /job
CMD ["dsrun", "--help"]
