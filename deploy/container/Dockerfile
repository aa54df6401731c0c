# The image for the coordinator and the workers, from the tarball of scripts/package:
#   docker build --file deploy/container/Dockerfile --tag tlcoord build/packages
# For GPUs, BASE is an image with the run-time libraries of CUDA, NCCL and cuDNN, in the build's major versions.
ARG BASE=debian:12-slim

FROM ${BASE} AS unpacked
COPY tlcoord-*.tar.gz /tmp/
RUN mkdir /opt/tlcoord && tar --extract --file /tmp/tlcoord-*.tar.gz --strip-components=1 --directory /opt/tlcoord

FROM ${BASE}
RUN python3 -c 'import ensurepip' 2>/dev/null || { apt-get update && \
      DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates python3-venv && \
      rm -rf /var/lib/apt/lists/*; }
COPY --from=unpacked /opt/tlcoord /opt/tlcoord
# The libraries for Hub models, chat templates and Parquet.
RUN /opt/tlcoord/share/tlcoord/setup-python --no-cache-dir
ENV PATH=${PATH}:/opt/tlcoord/bin
# The manifests run as this number. The second command fails if the base's C library is too old.
RUN useradd --uid 10001 --create-home tlworker && tlworker --version
USER 10001
CMD ["tlcoord", "--help"]
