# From the top of the clone: docker build -f daemon/deploy/Dockerfile -t opprofd .
FROM python:3.12-slim AS build
COPY pyproject.toml README.md /source/
COPY client /source/client
COPY daemon /source/daemon
COPY protos /source/protos
RUN python -m venv /opt/opprofd && /opt/opprofd/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/opprofd /opt/opprofd
# With NVIDIA's container runtime, these bring in NVML and reserve no GPU.
ENV PATH=/opt/opprofd/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
ENTRYPOINT ["opprofd"]
CMD ["--help"]
