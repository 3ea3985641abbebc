# One image for every container of the lab. `lab build` assembles the context and builds the last
# stage on its own, on top of the finished `runtime` stage, so a change to the source takes seconds.
# Nothing here needs BuildKit.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS system
ARG POSTGRES=17
# Debian 13 has PostgreSQL 17 and Debian 12 has 15. The next stage fetches the other versions.
RUN set -eu; \
    export DEBIAN_FRONTEND=noninteractive; \
    useradd --system --user-group --create-home --home-dir /var/lib/postgresql --shell /bin/bash postgres; \
    useradd --system --user-group --create-home --home-dir /var/lib/etcd etcd; \
    mkdir -p /etc/postgresql-common/createcluster.d; \
    echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.d/lab.conf; \
    printf 'path-exclude=/usr/share/%s/*\n' doc i18n info locale man > /etc/dpkg/dpkg.cfg.d/lab; \
    echo 'path-exclude=/usr/lib/postgresql/*/lib/bitcode/*' >> /etc/dpkg/dpkg.cfg.d/lab; \
    if [ "$POSTGRES" = 15 ]; then \
        for file in $(find /etc/apt -name sources.list -o -name '*.sources'); do \
            case $file in *.list) kind=list ;; *) kind=sources ;; esac; \
            sed s/trixie/bookworm/g "$file" > "/etc/apt/sources.list.d/bookworm.$kind"; \
        done; \
    fi; \
    server=; \
    case $POSTGRES in 15 | 17) \
        server=postgresql-$POSTGRES; \
        ln -s "/usr/lib/postgresql/$POSTGRES" /opt/postgresql ;; \
    esac; \
    apt-get update -o Acquire::Languages=none -o APT::Update::Error-Mode=any; \
    apt-get install --yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
        $server ca-certificates e2fsprogs etcd-client etcd-server haproxy iproute2 libfaketime mount \
        nftables pgbackrest procps python3 python3-venv tzdata; \
    apt-get clean; \
    rm -rf /var/lib/apt/lists/* /etc/ssl/private/ssl-cert-snakeoil.key

# Only /opt leaves this stage, so the host's certificates and pip settings reach no layer of the image.
FROM system AS downloads
ARG POSTGRES=17
ARG PATRONI
ARG PIP_INDEX_URL
COPY downloads /tmp/downloads
RUN set -eu; \
    cat /etc/ssl/certs/ca-certificates.crt >> /tmp/downloads/ca.pem; \
    export SSL_CERT_FILE=/tmp/downloads/ca.pem PIP_CERT=/tmp/downloads/ca.pem PIP_NO_CACHE_DIR=1; \
    python3 -m venv /tmp/tools; \
    install_into() { \
        venv=$1; shift; \
        python3 -m venv --without-pip "$venv"; \
        /tmp/tools/bin/pip --python "$venv/bin/python" install "$@"; \
    }; \
    install_into /opt/lab --requirement /tmp/downloads/requirements.txt; \
    install_into /opt/patroni "patroni[etcd3,psycopg3]==$PATRONI"; \
    echo /opt/lab/src > "$(echo /opt/lab/lib/python3*/site-packages)/pg-ha-lab.pth"; \
    apt-get update -o Acquire::Languages=none -o APT::Update::Error-Mode=any; \
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io gcc libc6-dev; \
    gcc -O2 -Wall -Werror -shared -fPIC -o /opt/lab/lib/slow-disk.so /tmp/downloads/slow-disk.c; \
    if [ ! -e /opt/postgresql ]; then \
        /tmp/tools/bin/pip install py-rattler; \
        /tmp/tools/bin/python -c "import asyncio, os, rattler; \
packages = asyncio.run(rattler.solve(['conda-forge'], ['postgresql $POSTGRES.*'], \
    virtual_packages=rattler.VirtualPackage.detect())); \
asyncio.run(rattler.install(packages, '/opt/postgresql', show_progress=False)); os._exit(0)"; \
        cd /opt/postgresql; \
        rm -rf include man share/doc share/man share/terminfo lib/terminfo lib/*.a; \
    fi; \
    /opt/postgresql/bin/postgres --version

FROM system AS runtime
COPY --from=downloads /opt /opt
# etcd3's generated code loads only with protobuf's Python implementation.
ENV PATH=/opt/lab/bin:/opt/patroni/bin:/opt/postgresql/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python
LABEL pg-ha-lab.image=true

FROM runtime
COPY opt /opt
RUN python -m compileall -q /opt/lab/src && { [ ! -d /opt/other ] || /opt/images/add-other-build; }
