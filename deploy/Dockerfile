# One image for the head, the workers and the driver. From the project's folder:
#
#     docker build -f deploy/Dockerfile -t autodist-ray .
#
# For GPUs, add --build-arg EXTRAS=all,gpu. Not tested: the test suite has no Docker.
FROM python:3.12-slim

ARG EXTRAS=all
# KubeRay's health checks call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml setup.py README.md MANIFEST.in autodist_ray.pth /src/
COPY autodist_ray /src/autodist_ray
RUN pip install --no-cache-dir "/src[${EXTRAS}]" "ray[default]" && rm -r /src

RUN useradd --create-home trainer
USER trainer
WORKDIR /home/trainer
# Put your own script in their place.
COPY --chown=trainer examples examples
