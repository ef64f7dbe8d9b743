# Every format beside MPI's fp32 all-reduce, between two hosts of one rank:
#   scripts/cluster.py configs/compression.yaml --mpirun --rate 1gbit
version: 1
hosts:
  - {name: left, address: 10.77.0.1, ranks: 0}
  - {name: right, address: 10.77.0.2, ranks: 1}
cases:
  - &plain {operation: all_reduce, schema: h2h, buffers: user, minbytes: 32M, maxbytes: 32M, iters: 2, warmup_iters: 1, rounds: 3, vs: mpi}
  - {<<: *plain, compress: all}
  - {<<: *plain, compress: [int4, mxfp4], rotation: hadamard}
