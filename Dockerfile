ARG BASE=python:3.11-slim
FROM ${BASE}

# The dependencies have a layer of their own, which a change to the source leaves alone.
# PACKAGES is for what a reward function imports.
ARG PACKAGES=
COPY pyproject.toml /src/
RUN python -c "import tomllib; print(*tomllib.load(open('/src/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > /src/requirements.txt \
    && python -m pip install --no-cache-dir --requirement /src/requirements.txt ${PACKAGES}

COPY . /src/
# A new volume takes its owner from the image.
RUN python -m pip install --no-cache-dir --no-deps /src \
    && install -D --mode 0644 --target-directory /opt/brigand /src/deploy/*.py \
    && useradd --uid 10001 --create-home brigand \
    && install --directory --owner brigand --group brigand --mode 0700 /data /live

ENV PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001
EXPOSE 7070 7071 7073
HEALTHCHECK --interval=3s --timeout=10s --start-period=60s CMD ["python", "/opt/brigand/health.py", "/data"]
ENTRYPOINT ["brigand"]
CMD ["server", "--data", "/data", "--listen", "0.0.0.0:7070"]
