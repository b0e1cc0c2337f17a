# One image for control hosts, nodes and the CLI. Its context is the repository's root.

# Debian 12 or newer. The build uses this image's own settings for apt and pip.
ARG BASE=debian:12-slim

FROM $BASE AS host
# For VMs, give "busybox-static qemu-system-x86 qemu-utils".
ARG EXTRA_PACKAGES=
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
      ca-certificates catatonit e2fsprogs fuse3 git libseccomp2 mmdebstrap nats-server openssl python3 $EXTRA_PACKAGES \
 && apt-get clean

FROM host AS build
RUN DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
      gcc libc6-dev libfuse3-dev pkg-config python3-dev python3-venv
WORKDIR /source
COPY requirements.lock .
# pyfuse3 alone has to be compiled, so a change to our own code does not repeat that.
RUN python3 -m venv /opt/dsec && /opt/dsec/bin/pip install -q --no-cache-dir -c requirements.lock pyfuse3
COPY scripts/nats-install scripts/
RUN bash scripts/nats-install /opt/dsec
COPY . .
RUN /opt/dsec/bin/pip install -q --no-cache-dir -c requirements.lock '.[node]'

FROM host
# A new volume takes the owner of the directory that it is mounted on.
RUN useradd --system --user-group --home-dir /var/lib/dsec dsec \
 && install -d -m 700 -o dsec -g dsec /var/lib/dsec /credentials/control /credentials/node
COPY --from=build /opt/dsec /opt/dsec
COPY compose/with-cgroups /usr/local/bin/
ENV PATH=/opt/dsec/bin:$PATH DSEC_HOME=/var/lib/dsec
# The home cannot lie on the container's overlay file system.
VOLUME /var/lib/dsec
HEALTHCHECK --interval=5s --timeout=20s --start-period=3m CMD ["dsec", "status", "--ready"]
ENTRYPOINT ["catatonit", "--"]
CMD ["dsec", "up"]
