# One host in `broker`, and any number in `workers`. A host may be in both.
broker:
  hosts:
    pi5.local:
workers:
  hosts:
    pi5.local:
    rock5b.local:
      edgepool_worker_options: --tag gpu
      edgepool_worker_environment:
        RUSTICL_ENABLE: panfrost
        RUSTICL_FEATURES: fp16
    zero2.local:
      edgepool_worker_options: --memory 128M
