# One image for the scheduler, the workers and the command. From the repository's root:
#   docker build -f cluster/Dockerfile -t dmast .
FROM python:3.12-slim

COPY pyproject.toml README.md /src/
COPY dmast /src/dmast
RUN pip install --no-cache-dir "/src[s3]" && rm -r /src

# Dask's default makes glibc map and unmap every temporary array. These are glibc's usual limits.
ENV MALLOC_TRIM_THRESHOLD_=67108864 MALLOC_MMAP_THRESHOLD_=33554432

RUN useradd --create-home --uid 1000 dmast
USER 1000
WORKDIR /home/dmast
CMD ["dmast", "--help"]
