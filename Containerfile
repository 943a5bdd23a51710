# An image with secure-fl and its pinned weights. docs/install.md says how to build and run it.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# Options of scripts/bundle, such as --coordinator.
ARG BUNDLE=""
COPY . /source
RUN python3 /source/scripts/bundle /bundle ${BUNDLE} && python3 /bundle/install.py /opt/secure-fl

FROM ${BASE}
COPY --from=build /opt/secure-fl /opt/secure-fl
RUN useradd --uid 1000 --create-home --home-dir /srv/secure-fl secure-fl
ENV PATH=/opt/secure-fl/bin:$PATH
USER 1000
WORKDIR /srv/secure-fl
# A site's key and privacy ledger must outlive the container.
VOLUME /srv/secure-fl
CMD ["secure-fl", "--help"]
