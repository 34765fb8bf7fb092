# export DATA=/directory/with/the/job OWNER=$(id -u):$(id -g)
# docker compose --file cluster/docker/compose.yaml up --build --detach --scale worker=4
# docker compose --file cluster/docker/compose.yaml run --rm bochner submit job.yaml --scheduler scheduler:8786
name: bochner

x-common: &common
  image: bochner
  user: ${OWNER:-1000:1000}
  networks: [cluster]
  volumes: ["${DATA:?Set DATA to the directory of the job and its data}:/data"]

services:
  scheduler:
    <<: *common
    build: {context: ../.., dockerfile: cluster/docker/Dockerfile}
    command: dask scheduler --no-dashboard --dashboard-address 127.0.0.1:8787
    restart: unless-stopped
  worker:
    <<: *common
    command: dask worker scheduler:8786 --nthreads 2 --memory-limit 4GB --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    cpus: 2
    mem_limit: 4g
    restart: unless-stopped
  bochner:
    <<: *common
    entrypoint: bochner
    profiles: [command]

networks:
  cluster:
    internal: true  # no port is published, and nothing is routed in or out
