# Two hosts of one rank, for measuring what a link gives, beside MPI:
#   scripts/cluster.py configs/one_link.yaml --mpirun --rate 1gbit
version: 1
hosts:
  - {name: left, address: 10.77.0.1, ranks: 0}
  - {name: right, address: 10.77.0.2, ranks: 1}
cases:
  - &large {operation: all_reduce, schema: h2h, buffers: user, minbytes: 32M, maxbytes: 32M, iters: 2, warmup_iters: 1, vs: mpi}
  - {<<: *large, operation: quant_all_reduce, minbytes: 8M, maxbytes: 8M}
