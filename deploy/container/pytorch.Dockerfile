# Adds the worker to your own image, whose Python and packages then serve `tlcoord launch` and command jobs:
#   docker build --file deploy/container/pytorch.Dockerfile --build-arg BASE=my-pytorch --tag my-worker deploy/container
ARG BASE
ARG TLCOORD=tlcoord

FROM ${TLCOORD} AS programs
USER root
# That environment belongs to the other image's Python.
RUN rm -rf /opt/tlcoord/lib/tlcoord/venv

FROM ${BASE}
USER root
RUN python3 -c 'import ensurepip' 2>/dev/null || { apt-get update && \
      DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates python3-venv && \
      rm -rf /var/lib/apt/lists/*; }
# The programs bring their own libraries, which nothing else in the image sees.
COPY --from=programs /opt/tlcoord /opt/tlcoord
RUN /opt/tlcoord/share/tlcoord/setup-python --no-cache-dir
ENV PATH=${PATH}:/opt/tlcoord/bin
# The manifests run as this number, and PyTorch needs it to have a name and a home.
# The second command fails if the base's C library is too old.
RUN useradd --uid 10001 --create-home tlworker && tlworker --version
USER 10001
