# Untested: no container engine has built this. docs/deployment.md says how to run it.
# The full image has the C compiler and headers that Triton needs at run time, and torch's wheels bring CUDA.
FROM python:3.12

# An extra to install as well, such as ray or mooncake-cuda13. The system's libraries are Mooncake's.
ARG EXTRAS=""
RUN apt-get update && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers libnuma1 libcurl4 \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir torch==2.13.0 "/source${EXTRAS:+[$EXTRAS]}"

# Models, their digests and compiled kernels are all cached under the home folder.
RUN useradd --create-home --home-dir /cache splitfire
USER splitfire
WORKDIR /cache
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["splitfire"]
