# Dispatch and combine beside MPI, on two hosts of four ranks:
#   scripts/cluster.py configs/experts.yaml --mpirun --rate 1gbit
version: 1
hosts:
  - {name: left, address: 10.77.0.1, ranks: 0-3}
  - {name: right, address: 10.77.0.2, ranks: 4-7}
cases:
  - {operation: dispatch, tokens: [128, 512], compress: e4m3, schema: h2h, buffers: user, iters: 1, warmup_iters: 1, rounds: 3, vs: mpi}
  - {operation: combine, tokens: 128, schema: h2h, buffers: user, iters: 1, warmup_iters: 1, rounds: 3, vs: mpi}
