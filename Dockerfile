# An image for a cluster's nodes, such as those of examples/cluster/rayjob.yaml:
#
#   docker build --tag hybrid:0.1.0 .
#   docker build --tag hybrid:0.1.0-cuda --build-arg EXTRAS=all,cuda .    # For nodes with NVIDIA GPUs.
FROM python:3.11-slim-bookworm

# KubeRay's probes use wget, torch.compile needs a compiler, and the GL libraries are for `hybrid eval --video`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libegl1 libgl1-mesa-dri mmseqs2 wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=all
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY hybrid /source/hybrid
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS]" && rm -r /source

RUN useradd --create-home --uid 1000 hybrid
USER 1000
WORKDIR /home/hybrid
CMD ["hybrid", "doctor"]
