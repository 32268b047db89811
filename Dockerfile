FROM python:3.11-slim AS build
# The pins come first, so that a change to the source reuses their layer.
COPY requirements/runtime.txt /src/
RUN python -m venv /opt/rollfit \
    && /opt/rollfit/bin/pip install --no-cache-dir --no-deps -r /src/runtime.txt
COPY pyproject.toml README.md LICENSE /src/
COPY proxy /src/proxy
RUN /opt/rollfit/bin/pip install --no-cache-dir --no-deps /src \
    && /opt/rollfit/bin/pip check \
    && /opt/rollfit/bin/pip uninstall --yes pip setuptools

FROM python:3.11-slim
COPY --from=build /opt/rollfit /opt/rollfit
RUN install -d -o 10001 /data
# Everything that rollfit writes goes under /data: the store, downloaded tokenizers, and an admin key
# if it is given none.
# It listens on every address, so it starts only with ROLLFIT_API_KEY, ROLLFIT_REQUIRE_OPEN or
# ROLLFIT_ALLOW_ANYONE.
ENV PATH=/opt/rollfit/bin:$PATH \
    HOME=/data \
    HF_HOME=/data/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1 \
    ROLLFIT_HOST=0.0.0.0 \
    ROLLFIT_PORT=8100 \
    ROLLFIT_STORE=/data/rollfit.db
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8100
# /health, not /ready: a restart does not help a gateway that is waiting for vLLM.
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['ROLLFIT_PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["rollfit"]
CMD ["serve"]
