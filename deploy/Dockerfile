# From the repository's root:
#   docker buildx build --platform linux/arm64,linux/amd64 -f deploy/Dockerfile -t edgepool .
FROM python:3.12-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/edgepool && /opt/edgepool/bin/pip install --no-cache-dir ".[text,video]"

FROM python:3.12-slim-bookworm
# Debian keeps only the newest version of a package, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends redis-server ocl-icd-libopencl1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home edgepool \
    && install -d -o edgepool /data /cache /pool
COPY --from=build /opt/edgepool /opt/edgepool
ENV PATH=/opt/edgepool/bin:$PATH EDGEPOOL_CACHE=/cache XDG_CACHE_HOME=/cache
USER 1000
ENTRYPOINT ["edgepool"]
