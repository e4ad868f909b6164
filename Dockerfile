# docker build --target cpu -t isogloss .   (or --target cuda, and run with --gpus all)
# docker run --user "$(id -u)" -v "$PWD:/data" -v isogloss-cache:/cache isogloss demo
FROM python:3.15-slim AS source
WORKDIR /opt/isogloss
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
# Any user may write to both folders. A named volume on /cache keeps the compiled kernels between runs.
RUN install -d -m 1777 /data /cache
ENV HOME=/cache NUMBA_CACHE_DIR=/cache/numba ISOGLOSS_CACHE=/cache/isogloss
ENTRYPOINT ["isogloss"]

# torch's Linux wheels bring CUDA 13, which needs NVIDIA's driver 580 or later on the host.
FROM source AS cuda
RUN pip install --no-cache-dir --constraint constraints.txt ".[studies,torch]"
WORKDIR /data
USER 1000

FROM source AS cpu
RUN pip install --no-cache-dir --constraint constraints.txt ".[studies]"
WORKDIR /data
USER 1000
