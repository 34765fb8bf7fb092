# From the root of the clone: docker build --file cluster/docker/Dockerfile --tag bochner .
FROM python:3-slim

# FROM cannot read a file, so uv provides the interpreter that .python-version names.
ENV UV_PYTHON_INSTALL_DIR=/opt/python UV_NO_CACHE=1 VIRTUAL_ENV=/opt/bochner PATH=/opt/bochner/bin:$PATH
COPY .python-version pyproject.toml README.md /tmp/bochner/
COPY src /tmp/bochner/src
RUN pip install --no-cache-dir uv \
    && uv venv --python "$(cat /tmp/bochner/.python-version)" /opt/bochner \
    && uv pip install --compile-bytecode '/tmp/bochner[s3]' \
    && rm -r /tmp/bochner

ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
USER 1000:1000
WORKDIR /data
CMD ["bochner", "--help"]
