# One image for the API, the Ray head and Ray's workers. From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg EXTRAS=vllm -t rollbook .
FROM python:3.11-slim-bookworm

# Models' code runs in bubblewrap, Triton compiles kernels as it runs, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap build-essential wget \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.13.15

ARG EXTRAS=""
COPY . /opt/rollbook
RUN cd /opt/rollbook \
    && uv pip install --system --no-cache --compile-bytecode \
        --constraint requirements/pins.txt ".${EXTRAS:+[$EXTRAS]}"

RUN useradd --create-home --uid 1000 rollbook
USER 1000
WORKDIR /home/rollbook
# Without that file, Ray asks cloud metadata addresses where it is, even with usage stats off.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .cache
# Without a URL that leads nowhere, `ray start` reports to its makers that reporting is off.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none \
    VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1

EXPOSE 8000
CMD ["rollbook", "serve", "--host", "0.0.0.0"]
